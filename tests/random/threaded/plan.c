/* Random threaded scripts, and their description. */
#include "tests/random/threaded/plan.h"

#include "tests/random/threaded/board.h"

enum { SHORT_STALL = 1000, LONG_STALL = 700000 /* longer than an exit waits for a peer */ };

static const struct {
	unsigned weight;
	const char *ways[4];
} act_kinds[ACT_KINDS] = {
	[ACT_SIGNAL] = { 22, { "signals interrupt", "signals restart", "handlers write", "signals are queued" } },
	[ACT_DUPLICATE] = { 30, { "dup2 over itself", "dup, close the copy", "dup, close", "dup, dup2 a file over" } },
	[ACT_STOP] = { 6, { "is stopped" } },
	[ACT_HAND_BACK] = { 10, { "hand-back" } },
	[ACT_FORK] = { 4, { "fork", "fork, the child closes", "fork, the child writes", "fork, the child reads" } },
	[ACT_PROCESS] = { 5, { "failed exec", "setgid" } },
	[ACT_ESCAPE] = { 4, { "SCM_RIGHTS", "fdopen", "nested epoll", "O_ASYNC" } },
	[ACT_UPGRADE] = { 8, { "upgrade" } },
};

static bool one_in(uint64_t *dice, unsigned count)
{
	return random_below(dice, count) == 0;
}

static unsigned count_ways(unsigned kind)
{
	unsigned count = 1;

	while (count < ARRAY_LENGTH(act_kinds[kind].ways) && act_kinds[kind].ways[count])
		count++;
	return count;
}

/* A death in the middle of a replay resets the stream, so a script with a kill starts none. */
static struct act random_act(uint64_t *dice, const struct plan *plan)
{
	struct act act = { .kind = RANDOM_WEIGHTED(dice, act_kinds,
						   plan->ending == END_KILL ? ACT_HAND_BACK : ACT_KINDS) };

	act.way = random_below(dice, count_ways(act.kind));
	act.end = random_below(dice, 2);
	act.stream = random_below(dice, most(plan->stream_count, 1));
	act.yields = random_below(dice, 3);
	act.stall = one_in(dice, 200) && plan->ending != END_KILL ? LONG_STALL : random_size(dice, SHORT_STALL);
	return act;
}

/* A thread that dies between a read and its record leaves a gap, unless it is the only reader. */
static struct flow_plan random_flow(uint64_t *dice, const struct plan *plan, unsigned from)
{
	bool reader_dies = is_mortal(plan) && from != plan->leaver, crowded = plan->stream_count > 3;
	struct flow_plan flow = { .writers = 1, .readers = 1 };

	if (one_in(dice, crowded ? 12 : 3))
		flow.writers = MAX_WRITERS;
	if (one_in(dice, crowded ? 12 : 3) && !reader_dies)
		flow.readers = 2 + random_below(dice, MAX_READERS - 1);
	if (one_in(dice, 4))
		flow.pace = PACE_LAZY;
	if (one_in(dice, plan->ending == END_KILL ? 2 : 16) && from == plan->leaver)
		flow.pace = PACE_HELD;
	flow.share =
		one_in(dice, 100) ? LARGEST_SHARE - random_below(dice, LARGEST_SHARE / 2) : 61 * random_size(dice, 600);
	/* A full window that nobody reads is handed back. */
	if (plan->ending == END_KILL || flow.pace == PACE_HELD)
		flow.share = least(flow.share, 40000);
	flow.start = random_below(dice, LANE_SIZE - LARGEST_SHARE);
	return flow;
}

/* Only where nothing flows toward an abrupt leaver does TCP promise the survivor all bytes and a clean end. */
static struct stream_plan random_stream(uint64_t *dice, const struct plan *plan)
{
	struct stream_plan stream = { .small_buffers = one_in(dice, 100) && plan->ending != END_KILL };

	for (unsigned end = 0; end < 2; end++) {
		stream.from[end] = random_flow(dice, plan, end);
		stream.nonblocking[end] = one_in(dice, plan->stream_count > 3 ? 4 : 2);
	}
	if (one_in(dice, is_abrupt(plan) ? 2 : 4))
		stream.from[!plan->leaver].writers = 0;
	return stream;
}

/* The survivor is stopped for longer than the leaver's hand-back waits, and the leaver's threads read meanwhile. */
static void cut_hand_back_short(uint64_t *dice, struct plan *plan)
{
	plan->acts[plan->act_count++] = (struct act){ .kind = ACT_STOP, .end = !plan->leaver, .stall = LONG_STALL };
	plan->late_phase = ending_phase(plan);
	if (!is_mortal(plan))
		plan->acts[plan->act_count++] = (struct act){ ACT_PROCESS, PROCESS_FAILS_EXEC, .end = plan->leaver };
	for (struct stream_plan *stream = plan->streams; stream < plan->streams + plan->stream_count; stream++)
		for (unsigned from = 0; from < 2; from++)
			if (!one_in(dice, 4))
				stream->from[from].pace = PACE_LATE;
}

/* Each costs a long stall. An exit that lingers shows the most. */
static unsigned rarity_of_cut(const struct plan *plan)
{
	if (plan->lingers)
		return 4;
	return is_mortal(plan) ? 40 : 1000;
}

static void choose_acts(uint64_t *dice, struct plan *plan)
{
	plan->act_count = 1 + random_below(dice, MAX_ACTS - 2);
	for (unsigned i = 0; i < plan->act_count; i++)
		plan->acts[i] = random_act(dice, plan);
	if (plan->ending != END_KILL && one_in(dice, rarity_of_cut(plan)))
		cut_hand_back_short(dice, plan);
}

void plan_generate(struct plan *plan, uint64_t seed, const struct plan_limits *limits)
{
	uint64_t dice = seed, fewest = most(limits->streams / 4, 1);
	bool mortal = random_below(&dice, 1000) < limits->mortal;

	*plan = (struct plan){ .seed = seed, .stream_count = 1 };
	plan->ending = mortal ? END_EXIT + random_below(&dice, END_KILL - END_EXIT + 1) : random_below(&dice, END_EXIT);
	if (limits->without & WITHOUT_CLOSE_UNDER && !mortal)
		plan->ending = least(plan->ending, END_CLOSE);
	plan->family = random_below(&dice, FAMILY_COUNT);
	plan->leaver = random_below(&dice, 2);
	plan->yields = random_below(&dice, 4);
	plan->aftermath = random_below(&dice, ESCAPE_WAYS + 1);
	plan->lingers = one_in(&dice, 2) && plan->ending == END_EXIT;
	plan->cold = one_in(&dice, 16) && plan->ending != END_KILL;
	if (limits->streams)
		plan->stream_count = fewest + random_below(&dice, limits->streams - fewest + 1);
	else if (one_in(&dice, 5))
		plan->stream_count = 2 + random_below(&dice, 2);
	for (unsigned i = 0; i < plan->stream_count; i++)
		plan->streams[i] = random_stream(&dice, plan);
	choose_acts(&dice, plan);
	for (struct act *act = plan->acts; act < plan->acts + plan->act_count; act++)
		if (act->kind < ACT_UPGRADE && limits->without & 1 << act->kind)
			*act = (struct act){ .kind = ACT_UPGRADE };
}

static void print_flow(const struct stream_plan *stream, unsigned from, FILE *out)
{
	static const char *const paces[] = { "eager", "lazy", "held", "late" };
	const struct flow_plan *flow = &stream->from[from];

	fprintf(out, " %c%s writes %u x %" PRIu32 " to %u %s;", 'A' + from,
		stream->nonblocking[from] ? " (non-blocking)" : "", flow->writers, flow->share, flow->readers,
		paces[flow->pace]);
}

void plan_print(const struct plan *plan, FILE *out)
{
	static const char *const endings[] = {
		"shutdown", "close",   "close under its threads", "dup2 a file under its threads", "exit", "_exit",
		"exec",	    "SIGKILL",
	};

	for (unsigned i = 0; i < plan->stream_count; i++) {
		fprintf(out, "  stream %u%s%s:", i, plan->cold ? " (cold)" : "",
			plan->streams[i].small_buffers ? " (small buffers)" : "");
		print_flow(&plan->streams[i], 0, out);
		print_flow(&plan->streams[i], 1, out);
		fputc('\n', out);
	}
	for (const struct act *act = plan->acts; act < plan->acts + plan->act_count; act++) {
		fprintf(out, "  %c%u %s", 'A' + act->end, act->stream, act_kinds[act->kind].ways[act->way]);
		if (act->kind == ACT_STOP)
			fprintf(out, " for up to %" PRIu32 " us", act->stall);
		fputc('\n', out);
	}
	fprintf(out, "  %c ends with %s%s\n", 'A' + plan->leaver, endings[plan->ending],
		plan->lingers ? ", lingering" : "");
	if (plan->ending == END_KILL && plan->aftermath < ESCAPE_WAYS)
		fprintf(out, "  %c %s\n", 'A' + !plan->leaver, act_kinds[ACT_ESCAPE].ways[plan->aftermath]);
}
