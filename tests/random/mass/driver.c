/* Plans the rounds of mass.h, does the harm, and judges: nothing that TCP would deliver is lost, and nothing is reset.
 */

#include "tests/random/mass/mass.h"

static const char usage[] =
	"usage: mass [OPTION...]\n"
	"  --preload LIBRARY   the interposer, which needs a key; without one, kernel TCP is tested\n"
	"  --durable 0|1       whether the transport's bytes outlive their writer (1)\n"
	"  --seed N            of the first round (1)\n"
	"  --count N           rounds, each with at least one fault (100)\n"
	"  --jobs N            rounds at a time, each between hosts of its own (1)\n"
	"  --streams N         in a large round, at most 16000 (2000)\n"
	"  --large N           one round in so many is large (32)\n"
	"  --trouble N         only this trouble, by its number in the summary\n"
	"  --seconds N         stop early after so long\n"
	"  --findings N        stop after so many bad rounds (1)\n"
	"  --fast PERCENT      fail unless so many rounds used a fast path (0)\n"
	"  --patience MS       after which a step hangs (30000)\n"
	"  --trace 0|1         keep the trace of each bad round here, as SEED.trace (0)\n"
	"  --hold SECONDS      keep the processes of a bad round, for a debugger";

static uint64_t durable = 1, first_seed = 1, wanted = 100, jobs = 1, most_streams = 2000, large = 32, only_trouble;
static uint64_t seconds, most_findings = 1, least_fast, patience = 30000, hold, trace;
static const char *preload;

enum trouble { NONE = 1, LOW_LIMIT, FULL_TABLE, LOSS, SIDE_DROPPED, SIDE_RESET, DAMAGE, TIMEOUTS, TROUBLES };
/* What the driver does to an end, before the last writes or among them. */
enum blow { BLOW_NONE, STOP_READER, KILL_READER, STOP_WRITER, KILL_WRITER, BLOWS };

static const struct {
	const char *name;
	unsigned weight;
} troubles[TROUBLES] = {
	[NONE] = { "a sound network", 22 },
	[LOW_LIMIT] = { "a low descriptor limit", 8 },
	[FULL_TABLE] = { "no descriptor left", 8 },
	[LOSS] = { "packet loss", 8 },
	[SIDE_DROPPED] = { "side connections dropped", 4 },
	[SIDE_RESET] = { "side connections reset", 6 },
	[DAMAGE] = { "damaged frames", 7 },
	[TIMEOUTS] = { "long loss with timeouts", 1 },
};

static const char *const blows[] = { "no blow", "reader stopped", "reader killed", "writer stopped", "writer killed" };
static const char *const close_ways[] = { "writes", "writes and closes", "writes and shuts down" };
static const char *const exit_ways[] = { "stays", "exits", "calls _exit", "is killed", "aborts", "stops" };

enum { USER_TIMEOUT = 4000 };

struct mass_round {
	uint64_t seed, dice;
	enum trouble trouble;
	bool late; /* a firewall closes only just before the last writes */
	enum blow blow;
	unsigned blow_after; /* so many last writes */
	bool early; /* the faults do not wait for the upgrades */
	bool fast;
};

/* Shared by the jobs. */
static struct totals {
	_Atomic uint64_t begun, done, fast, findings, rounds[TROUBLES], excused[TROUBLES];
} * totals;

static struct mass_board *board;
static struct mass_plan *plan;
static int board_fd;
static pid_t ends[2];

static struct mass_round plan_round(uint64_t seed)
{
	struct mass_round round = { .seed = seed, .dice = seed };
	uint64_t *dice = &round.dice;

	memset(board, 0, sizeof(*board));
	round.trouble = RANDOM_WEIGHTED(dice, troubles, TROUBLES);
	round.trouble = only_trouble ?: round.trouble;
	plan->dice = random_next(dice);
	plan->streams = random_size(dice, least(most_streams, 64));
	if (random_below(dice, large) == 0 && round.trouble != TIMEOUTS)
		plan->streams = most_streams;
	plan->piece = random_size(dice, 512);
	plan->last_piece = random_size(dice, LONGEST_PIECE);
	if (round.trouble == LOW_LIMIT || round.trouble == FULL_TABLE)
		plan->descriptors = plan->streams + plan->streams / 4 + 64 + random_below(dice, 256);
	if (round.trouble == TIMEOUTS || (plan->streams <= 64 && random_below(dice, 4) == 0)) {
		unsigned which = 1 + random_below(dice, 3);

		plan->user_timeout = which & 1 ? USER_TIMEOUT : 0;
		plan->keep_alive = which & 2;
	}
	plan->port = FIRST_SERVICE_PORT + seed % SERVICE_PORTS;
	plan->writer = random_below(dice, 2);
	plan->filler = random_below(dice, 2);
	plan->close_way = random_below(dice, CLOSE_WAYS);
	plan->exit_way = random_below(dice, EXIT_WAYS);
	round.late = random_below(dice, 2);
	round.blow = random_below(dice, 4) ? random_below(dice, BLOWS) : STOP_READER;
	if (round.trouble == NONE && round.blow == BLOW_NONE && plan->exit_way < WAY_KILL)
		round.blow = STOP_READER;
	round.blow_after = random_below(dice, 2) ? 1 + random_below(dice, plan->streams) : 0;
	round.early = random_below(dice, 8) == 0;
	return round;
}

static void start_end(enum host host)
{
	if ((ends[host] = fork_tied()))
		return;
	host_enter(host);
	if (plan->descriptors)
		MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ plan->descriptors, plan->descriptors }));
	exec_end(preload, "act", board_fd, host);
}

/* CLD_EXITED, CLD_KILLED and so on, or 0 while it runs. */
static siginfo_t state_of(enum host host)
{
	siginfo_t state = { 0 };

	MUST(waitid(P_PID, ends[host], &state, WEXITED | WSTOPPED | WNOHANG | WNOWAIT));
	return state;
}

static bool is_gone(enum host host)
{
	return has_exited(ends[host]);
}

static bool await(bool (*condition)(void), uint64_t milliseconds)
{
	uint64_t start = clock_now();

	while (!condition()) {
		if (clock_now() - start > milliseconds * MILLISECOND)
			return false;
		pause_for(least(MILLISECOND + (clock_now() - start) / 16, 50 * MILLISECOND));
	}
	return true;
}

static bool has_crashed_early(void)
{
	return is_gone(SERVER) || is_gone(CLIENT);
}

static bool both_took_step(void)
{
	return has_crashed_early() ||
	       (board->ends[SERVER].step == board->step && board->ends[CLIENT].step == board->step);
}

static bool take_step(enum step step)
{
	board->step = step;
	return await(both_took_step, patience) && !has_crashed_early();
}

static bool are_all_fast(void)
{
	return board->ends[SERVER].fast == plan->streams && board->ends[CLIENT].fast == plan->streams;
}

/* An end that is stopped inside its close is in the middle of a hand-back. */
static bool has_read_all(enum host host)
{
	for (unsigned i = 0; i < plan->streams; i++) {
		const struct mass_stream *stream = &board->ends[host].streams[i],
					 *sender = &board->ends[!host].streams[i];

		if (!stream->ended && stream->received < sender->written && !sender->closing)
			return false;
	}
	return true;
}

static bool is_quiet(void)
{
	return has_read_all(SERVER) && has_read_all(CLIENT);
}

static bool reader_has_all(void)
{
	return board->ends[plan->writer].exiting || has_read_all(!plan->writer);
}

static bool has_writer_left(void)
{
	return board->ends[plan->writer].step == STEP_LAST || state_of(plan->writer).si_code;
}

static bool has_reader_finished(void)
{
	return board->ends[!plan->writer].step == STEP_LAST || is_gone(!plan->writer);
}

static bool has_firewall(const struct mass_round *round)
{
	return round->trouble == SIDE_DROPPED || round->trouble == SIDE_RESET;
}

static void close_firewall(struct mass_round *round)
{
	unsigned where = 1 + random_below(&round->dice, 3);

	for (enum host host = SERVER; host <= CLIENT; host++)
		if (where >> host & 1)
			(round->trouble == SIDE_DROPPED ? network_drop_side : network_reset_side)(host);
}

static void damage_frames(struct mass_round *round)
{
	for (unsigned tries = 0, damaged = 0; tries < (round->fast ? 3 : 1) && !damaged; tries++) {
		network_intercept(random_below(&round->dice, 2));
		damaged = network_relay(&round->dice, 300 * MILLISECOND);
	}
}

static bool trouble_the_talk(struct mass_round *round)
{
	if (round->trouble == LOSS || round->trouble == TIMEOUTS) {
		unsigned one_in = round->trouble == LOSS ? 23 + 2 * random_below(&round->dice, 40) : 97;

		network_lose(SERVER, one_in);
		network_lose(CLIENT, one_in + 2);
	}
	if (has_firewall(round) && !round->late)
		close_firewall(round);
	if (round->trouble == DAMAGE)
		damage_frames(round);
	if (round->trouble == TIMEOUTS) {
		board->slowly = true;
		pause_for((USER_TIMEOUT + 1500) * MILLISECOND);
	}
	if (round->trouble == FULL_TABLE && !take_step(STEP_FILL_TABLE))
		return false;
	pause_for(random_size(&round->dice, 20) * MILLISECOND);
	return true;
}

static void strike(const struct mass_round *round)
{
	enum host victim = round->blow == STOP_READER || round->blow == KILL_READER ? !plan->writer : plan->writer;

	if (round->blow != BLOW_NONE)
		kill(ends[victim], round->blow == STOP_READER || round->blow == STOP_WRITER ? SIGSTOP : SIGKILL);
}

/* Whether bytes that a write has accepted need nothing more from the writer. */
static bool needs_no_writer(const struct mass_round *round)
{
	bool hands_back = has_firewall(round) || round->trouble == DAMAGE || round->trouble == FULL_TABLE;

	return !preload || (durable && !hands_back);
}

static const char *see_writer_off(const struct mass_round *round)
{
	for (;;) {
		if (!await(has_writer_left, patience))
			return "the writer hangs in its last writes, in close or in exit";
		if (state_of(plan->writer).si_code != CLD_STOPPED)
			return NULL;
		if (needs_no_writer(round) && round->blow != STOP_READER && round->blow != KILL_READER &&
		    !await(reader_has_all, patience))
			return "a stopped writer's bytes do not arrive";
		kill(ends[plan->writer], SIGCONT);
	}
}

static const char *play_last_writes(struct mass_round *round)
{
	if (has_firewall(round) && round->late)
		close_firewall(round);
	if (!round->blow_after)
		strike(round);
	board->step = STEP_LAST;
	if (round->blow_after) {
		word_await(&board->ends[plan->writer].last_writes, round->blow_after, clock_now() + SECOND);
		strike(round);
	}

	const char *failure = see_writer_off(round);

	if (failure)
		return failure;
	/* Now and then for longer than the library's own timers. */
	if (round->blow == STOP_READER)
		pause_for(random_below(&round->dice, 16) ? 5 * MILLISECOND : 1500 * MILLISECOND);
	kill(ends[!plan->writer], SIGCONT);
	for (uint64_t deadline = clock_now() + patience * MILLISECOND; !await(has_reader_finished, 100);) {
		if (!clock_left(deadline))
			return "the reader never comes to the end";
		/* The driver's stop may have come only after the writer had finished. */
		kill(ends[plan->writer], SIGCONT);
	}
	return NULL;
}

static const char *play(struct mass_round *round)
{
	start_end(SERVER);
	start_end(CLIENT);
	if (!take_step(STEP_TALK))
		return "the ends do not connect";
	if (preload && !round->early)
		await(are_all_fast, 3000 + 2 * plan->streams);
	round->fast = 2 * board->ends[!plan->writer].fast >= plan->streams;
	if (!trouble_the_talk(round) || !take_step(STEP_QUIET))
		return "an end hangs or has crashed as they talk";
	if (!await(is_quiet, patience))
		return "bytes do not arrive as they talk";
	return play_last_writes(round);
}

static bool has_crashed(const struct mass_round *round, enum host host)
{
	siginfo_t state = state_of(host);
	bool writes = host == plan->writer;

	if (!is_gone(host))
		return false;
	if (state.si_code == CLD_EXITED)
		return !writes || state.si_status;
	if (state.si_status == SIGABRT)
		return !writes || plan->exit_way != WAY_ABORT;
	return state.si_status != SIGKILL || (!writes && round->blow != KILL_READER);
}

/* A writer's close, shutdown and exit hand back, and so do bytes that a busy machine's reader leaves unread. */
static bool was_handing_back(unsigned index)
{
	const struct mass_end *writer = &board->ends[plan->writer];
	enum reason reason = board->ends[!plan->writer].streams[index].reason;

	return writer->exiting || writer->streams[index].closing || reason == REASON_UNREAD || reason == REASON_CUT;
}

/* The one thing that TCP does better. What is missing must then be an error. */
static bool may_lose(const struct mass_round *round, unsigned index)
{
	siginfo_t state = state_of(plan->writer);
	bool whole =
		board->ends[!plan->writer].streams[index].received >= board->ends[plan->writer].streams[index].written;

	return preload && (state.si_code == CLD_KILLED || state.si_code == CLD_DUMPED) &&
	       (!needs_no_writer(round) || (whole && was_handing_back(index)));
}

static const char *judge_stream(const struct mass_round *round, unsigned index)
{
	const struct mass_stream *writer = &board->ends[plan->writer].streams[index];
	const struct mass_stream *reader = &board->ends[!plan->writer].streams[index];

	if (reader->wrong_bytes || writer->wrong_bytes || reader->received > writer->offered ||
	    writer->received > reader->offered)
		return "an end read bytes that were not written";
	/* A blow before the last step may reach the writer while it still reads. */
	if (round->blow == KILL_READER)
		return NULL;
	if (writer->error || writer->ended)
		return "the writer's healthy stream broke";
	if (reader->error)
		return may_lose(round, index) ? NULL : "the reader got an error";
	return reader->ended && reader->received < writer->written ? "the reader lost bytes silently" : NULL;
}

static void describe_stream(unsigned index)
{
	for (enum host host = SERVER; host <= CLIENT; host++) {
		const struct mass_stream *stream = &board->ends[host].streams[index];

		printf("  stream %u at the %s, process %d: wrote %" PRIu64 ", read %" PRIu64 "%s%s; %s, reason %d\n",
		       index, host == plan->writer ? "writer" : "reader", ends[host], stream->written, stream->received,
		       stream->ended ? " to the end" : "", stream->fast ? ", fast" : "", strerror(stream->error),
		       stream->reason);
	}
}

static void describe(const struct mass_round *round, const char *failure, unsigned bad, unsigned example)
{
	printf("round %" PRIu64 ": %s (%u of %u streams)\n  %s%s%s%s; the %s %s up to %u bytes and %s; %s after %u\n",
	       round->seed, failure, bad, plan->streams, troubles[round->trouble].name,
	       has_firewall(round) && round->late ? " late" : "", plan->user_timeout ? ", user timeout" : "",
	       plan->keep_alive ? ", keep-alive" : "", plan->writer == SERVER ? "server" : "client",
	       close_ways[plan->close_way], plan->last_piece, exit_ways[plan->exit_way], blows[round->blow],
	       round->blow_after);
	describe_stream(example);
	fflush(stdout);
	pause_for(hold * SECOND);
}

static bool judge(const struct mass_round *round, const char *hang)
{
	const char *failure = has_crashed(round, SERVER) || has_crashed(round, CLIENT) ? "an end crashed" : NULL;
	const struct mass_stream *read = board->ends[!plan->writer].streams;
	const struct mass_stream *written = board->ends[plan->writer].streams;
	bool excused = false;
	unsigned bad = 0, example = 0;

	for (unsigned i = 0; i < plan->streams; i++) {
		bool lags = read[i].received < written[i].written || written[i].received < read[i].written ||
			    (board->step == STEP_LAST && !read[i].ended);
		const char *verdict = judge_stream(round, i) ?: lags ? hang : NULL;

		if (verdict && !bad++)
			example = i;
		failure = failure ?: verdict;
		excused |= read[i].error && !verdict;
	}
	totals->excused[round->trouble] += excused;
	if (failure || hang)
		describe(round, failure ?: hang, bad, example);
	return !failure && !hang;
}

static void play_and_judge(struct mass_round *round)
{
	char log[32];

	snprintf(log, sizeof(log), "%" PRIu64 ".trace", round->seed);
	if (trace)
		MUST(setenv("FABSOCK_LOG_FILE", log, 1));

	bool good = judge(round, play(round));

	for (enum host host = SERVER; host <= CLIENT; host++) {
		kill(ends[host], SIGKILL);
		reap(ends[host]);
	}
	network_mend();
	if (trace && good)
		unlink(log);
	totals->findings += !good;
}

static void run_job(void)
{
	uint64_t deadline = deadline_after(seconds);

	network_make();
	board = shared_new(sizeof(*board), &board_fd);
	plan = &board->plan;
	for (uint64_t number;
	     totals->findings < most_findings && clock_left(deadline) && (number = totals->begun++) < wanted;) {
		struct mass_round round = plan_round(first_seed + number);

		play_and_judge(&round);
		totals->rounds[round.trouble]++;
		totals->fast += round.fast;
		totals->done++;
	}
}

static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	MUST(getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max = least(limit.rlim_max, 4 * MASS_STREAMS);
	MUST(setrlimit(RLIMIT_NOFILE, &limit));
	if (limit.rlim_max < most_streams + most_streams / 4 + 320)
		fail("the limit on descriptors is too low for %" PRIu64 " streams", most_streams);
}

int main(int count, char **arguments)
{
	const struct number_option numbers[] = {
		{ "durable", &durable },
		{ "seed", &first_seed },
		{ "count", &wanted },
		{ "jobs", &jobs },
		{ "streams", &most_streams },
		{ "large", &large },
		{ "trouble", &only_trouble },
		{ "seconds", &seconds },
		{ "findings", &most_findings },
		{ "fast", &least_fast },
		{ "patience", &patience },
		{ "hold", &hold },
		{ "trace", &trace },
		{ NULL, NULL },
	};

	if (count == 4 && !strcmp(arguments[1], "act"))
		mass_end_main(atoi(arguments[2]), atoi(arguments[3]));
	preload = parse_options(count, arguments, numbers, usage);
	if (!most_streams || most_streams > MASS_STREAMS || !large || !jobs || only_trouble >= TROUBLES)
		fail("%s", usage);
	raise_descriptor_limit();
	totals = shared_new(sizeof(*totals), NULL);

	bool sound = run_jobs(jobs, run_job);

	for (enum trouble trouble = NONE; trouble < TROUBLES; trouble++)
		printf("%u %-25s%6" PRIu64 " rounds%6" PRIu64 " with an error for a killed writer\n", trouble,
		       troubles[trouble].name, totals->rounds[trouble], totals->excused[trouble]);
	printf("%" PRIu64 " rounds, %" PRIu64 " bad; %" PRIu64 "%% on streams that bypassed the kernel\n", totals->done,
	       totals->findings, 100 * totals->fast / most(totals->done, 1));
	return !sound || totals->findings || 100 * totals->fast < least_fast * totals->done;
}
