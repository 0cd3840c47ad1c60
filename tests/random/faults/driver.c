/* Plans the rounds, does the harm, and judges what the ends have read. */

#include <sys/wait.h>

#include "tests/random/faults/faults.h"

static const char usage[] = "usage: faults [OPTION...]\n"
			    "  --preload LIBRARY   the interposer; without one, kernel TCP is tested\n"
			    "  --seed N            of the first round (1)\n"
			    "  --count N           faults to do (100)\n"
			    "  --streams N         between the two ends in each round, at most 64 (1)\n"
			    "  --seconds N         stop early after so long\n"
			    "  --findings N        stop after so many bad rounds (1)\n"
			    "  --fast PERCENT      fail unless so many rounds used a fast path (0)\n"
			    "  --patience MS       after which a round hangs (30000)\n"
			    "  --hold SECONDS      keep the processes of a bad round, for a debugger";

static uint64_t first_seed = 1, wanted = 100, seconds, most_findings = 1, least_fast, patience = 30000, hold;
static uint64_t streams = 1;
static const char *preload;

enum fault { KILL, STOP, EXEC, CUT_LINK, SILENCE_LINK, CUT_CHANNEL, NO_MEMORY, NO_DESCRIPTORS, FAILED_CALLS, FAULTS };
enum moment { IN_UPGRADE, IN_FLOW, IN_HAND_BACK, MOMENTS };

static const char *const moments[] = { "during the upgrade", "in full flow", "during a hand-back" };
static struct {
	const char *name;
	unsigned weight;
	bool may_reset; /* the others must lose nothing */
	unsigned done, resets;
} faults[FAULTS] = {
	[KILL] = { "kill", 4, true, 0, 0 },
	[STOP] = { "stop", 4, false, 0, 0 },
	[EXEC] = { "exec", 2, false, 0, 0 },
	[CUT_LINK] = { "cut link", 3, false, 0, 0 },
	[SILENCE_LINK] = { "silent link", 1, false, 0, 0 },
	[CUT_CHANNEL] = { "cut channel", 2, true, 0, 0 },
	[NO_MEMORY] = { "no memory", 3, false, 0, 0 },
	[NO_DESCRIPTORS] = { "no descriptors", 2, false, 0, 0 },
	[FAILED_CALLS] = { "failed calls", 5, true, 0, 0 },
};

struct round {
	uint64_t seed, dice;
	enum fault fault;
	enum moment moment;
	unsigned victim;
	bool spoiled; /* the ends may never upgrade again */
};

static struct board *board;
static int board_fd;
static pid_t ends[2];
static struct supervisor *supervisors[2];

static void stop_end(unsigned end)
{
	if (!ends[end])
		return;
	kill(ends[end], SIGKILL);
	reap(ends[end]);
	if (supervisors[end])
		supervisor_stop(supervisors[end]);
	ends[end] = 0;
	supervisors[end] = NULL;
}

static void start_end(unsigned end, bool supervised)
{
	stop_end(end);
	board->finished[end] = board->started;
	board->supervisor_fd = 0;
	if (!(ends[end] = fork_tied())) {
		if (supervised)
			supervisor_submit(board);
		exec_end(preload, "act", board_fd, end);
	}
	if (supervised && !(supervisors[end] = supervisor_start(board, ends[end])))
		start_end(end, false);
}

static struct round plan_round(uint64_t seed)
{
	struct round round = { .seed = seed, .dice = seed };
	unsigned directions = 1 + random_below(&round.dice, 3);

	round.fault = RANDOM_WEIGHTED(&round.dice, faults, FAULTS);
	round.moment = random_below(&round.dice, MOMENTS);
	round.victim = random_below(&round.dice, 2);
	board->plan.dice = random_next(&round.dice);
	board->plan.streams = streams;
	board->plan.writes[0] = directions & 1;
	board->plan.writes[1] = directions & 2;
	board->plan.threaded = random_below(&round.dice, 2) && round.fault != EXEC;
	board->plan.largest = PATTERN_SPAN >> random_below(&round.dice, 8);
	memset(board->requests, 0, sizeof(board->requests));
	memset(board->reports, 0, sizeof(board->reports));
	return round;
}

/* Whether half of the streams have. */
static bool went_fast(void)
{
	unsigned count = 0;

	for (unsigned i = 0; i < streams; i++)
		count += board->reports[0][i].went_fast || board->reports[1][i].went_fast;
	return 2 * count >= streams;
}

static bool saw_error(void)
{
	for (unsigned i = 0; i < streams; i++)
		if (board->reports[0][i].error || board->reports[1][i].error)
			return true;
	return false;
}

static void ask_for_hand_back(struct round *round)
{
	unsigned choice = random_below(&round->dice, 2 * streams);

	board->reports[choice % 2][choice / 2].hand_back = true;
}

static void dawdle(struct round *round, uint64_t longest)
{
	pause_for(random_size(&round->dice, longest / MICROSECOND) * MICROSECOND);
}

static void await_moment(struct round *round)
{
	uint64_t deadline = clock_now() + patience / 8 * MILLISECOND;

	while (preload && round->moment != IN_UPGRADE && !went_fast() && !round->spoiled) {
		pause_for(200 * MICROSECOND);
		round->spoiled = !clock_left(deadline);
	}
	dawdle(round, 2 * MILLISECOND);
	if (round->moment == IN_HAND_BACK) {
		ask_for_hand_back(round);
		pause_for(random_below(&round->dice, 150) * MICROSECOND);
	}
}

/* Shortages matter most to upgrades and hand-backs, so some are made while one lasts. */
static void stir(struct round *round)
{
	for (unsigned turns = 1 + random_below(&round->dice, 4); turns--;) {
		dawdle(round, 4 * MILLISECOND);
		ask_for_hand_back(round);
	}
	dawdle(round, 4 * MILLISECOND);
}

static bool fail_calls(struct round *round)
{
	struct supervisor *supervisor = supervisors[round->victim];

	if (!supervisor)
		return false;
	supervisor_fail(supervisor, random_size(&round->dice, round->fault == NO_MEMORY ? 2 : 16),
			round->fault == NO_MEMORY);
	stir(round);
	return supervisor_fail(supervisor, 0, false);
}

static void withhold_descriptors(struct round *round)
{
	struct rlimit limit;

	MUST(prlimit(ends[round->victim], RLIMIT_NOFILE, NULL, &limit));
	MUST(prlimit(ends[round->victim], RLIMIT_NOFILE, &(struct rlimit){ 5, limit.rlim_max }, NULL));
	stir(round);
	MUST(prlimit(ends[round->victim], RLIMIT_NOFILE, &limit, NULL));
}

/* Now and then for longer than a writer waits before it hands back. */
static void stop_a_while(struct round *round)
{
	kill(ends[round->victim], SIGSTOP);
	if (random_below(&round->dice, 16) == 0)
		pause_for(300 * MILLISECOND);
	stir(round);
	kill(ends[round->victim], SIGCONT);
}

static bool cut(struct round *round, enum cut how)
{
	bool done = cut_sockets(ends[round->victim], how, board->reports[round->victim], streams);

	round->spoiled |= done && how != CUT_CONTROL;
	return done;
}

/* False when there was nothing to harm. */
static bool do_harm(struct round *round)
{
	struct requests *victim = &board->requests[round->victim];

	switch (round->fault) {
	case KILL:
		stop_end(round->victim);
		return true;
	case STOP:
		stop_a_while(round);
		return true;
	case EXEC:
		victim->exec_plain = random_below(&round->dice, 2);
		victim->exec = true;
		stir(round);
		return true;
	case CUT_LINK:
		return cut(round, CUT_RESET);
	case SILENCE_LINK:
		return cut(round, CUT_SILENCE);
	case CUT_CHANNEL:
		return cut(round, CUT_CONTROL);
	case NO_DESCRIPTORS:
		withhold_descriptors(round);
		return true;
	default:
		return fail_calls(round);
	}
}

static const char *await_ends(_Atomic uint32_t words[2])
{
	uint64_t deadline = clock_now() + patience * MILLISECOND;
	const char *failure = NULL;

	for (unsigned end = 0; end < 2 && !failure; end++)
		if (ends[end])
			failure = ends_await(ends, &words[end], board->started, deadline);
	return failure;
}

static const char *judge_reader(const struct round *round, unsigned end, unsigned stream)
{
	const struct report *reader = &board->reports[end][stream], *writer = &board->reports[!end][stream];

	if (reader->wrong_bytes || reader->received > writer->offered)
		return "an end read bytes that were not written";
	if (!ends[end])
		return NULL;
	if (reader->error)
		return faults[round->fault].may_reset ? NULL : "an end got an error";
	if (board->plan.writes[!end] && writer->error && ends[!end] && !board->plan.writes[end])
		return "the writer got an error, and the reader a clean end";
	return reader->received < writer->written ? "an end lost bytes silently" : NULL;
}

static const char *judge(const struct round *round)
{
	const char *failure = NULL;

	for (unsigned i = 0; i < streams && !failure; i++)
		failure = judge_reader(round, 0, i) ?: judge_reader(round, 1, i);
	return failure;
}

static const char *play(struct round *round, bool *harmed)
{
	bool needs_supervisor = round->fault == NO_MEMORY || round->fault == FAILED_CALLS;
	const char *failure;

	for (unsigned end = 0; end < 2; end++)
		if (!ends[end] || (needs_supervisor && end == round->victim && !supervisors[end]))
			start_end(end, needs_supervisor && end == round->victim);
	word_set(&board->started, board->started + 1);
	if ((failure = await_ends(board->connected)))
		return failure;
	await_moment(round);
	*harmed = do_harm(round);
	dawdle(round, 3 * MILLISECOND);
	board->requests[0].stop_writing = board->requests[1].stop_writing = true;
	return await_ends(board->finished) ?: judge(round);
}

static void describe(const struct round *round, const char *failure)
{
	printf("round %" PRIu64 ": %s after '%s' at end %u %s (%s)\n", round->seed, failure, faults[round->fault].name,
	       round->victim, moments[round->moment], board->plan.threaded ? "threads" : "poll");
	for (unsigned i = 0; i < 2 * streams; i++) {
		unsigned stream = i / 2, end = i % 2;
		const struct report *report = &board->reports[end][stream];

		printf("  stream %u at end %u, process %d: wrote %" PRIu64 "%s, read %" PRIu64 "%s; %s\n", stream, end,
		       ends[end], report->written, report->write_over ? "" : " so far", report->received,
		       report->read_over ? "" : " so far", strerror(report->error));
	}
	for (unsigned end = 0; end < 2; end++) {
		siginfo_t info = { 0 };

		if (ends[end] && !waitid(P_PID, ends[end], &info, WEXITED | WNOHANG | WNOWAIT) && info.si_pid)
			printf("  end %u ended with %s %d\n", end, info.si_code == CLD_EXITED ? "status" : "signal",
			       info.si_status);
	}
	fflush(stdout);
	pause_for(hold * SECOND);
}

int main(int count, char **arguments)
{
	const struct number_option numbers[] = {
		{ "seed", &first_seed }, { "seconds", &seconds },
		{ "count", &wanted },	 { "findings", &most_findings },
		{ "fast", &least_fast }, { "patience", &patience },
		{ "hold", &hold },	 { "streams", &streams },
		{ NULL, NULL },
	};
	uint64_t seed, done = 0, fast = 0, findings = 0;

	if (count == 4 && (!strcmp(arguments[1], "act") || !strcmp(arguments[1], "resume")))
		end_main(atoi(arguments[2]), atoi(arguments[3]), arguments[1][0] == 'r');
	preload = parse_options(count, arguments, numbers, usage);
	if (!streams || streams > MOST_STREAMS)
		fail("%s", usage);
	isolate_network();
	board = shared_new(sizeof(*board), &board_fd);
	board->listener = listen_on(FAMILY_IPV4, &board->port);
	MUST(fcntl(board->listener, F_SETFD, 0));
	uint64_t deadline = deadline_after(seconds);

	for (seed = first_seed; done < wanted && findings < most_findings && clock_left(deadline); seed++) {
		struct round round = plan_round(seed);
		bool harmed = false;
		const char *failure = play(&round, &harmed);

		done += harmed;
		fast += harmed && went_fast();
		faults[round.fault].done += harmed;
		faults[round.fault].resets += saw_error();
		findings += failure != NULL;
		if (failure)
			describe(&round, failure);
		for (unsigned end = 0; end < 2; end++)
			if (failure || round.spoiled || board->requests[end].exec_plain)
				stop_end(end);
		while (poll(&(struct pollfd){ board->listener, POLLIN, 0 }, 1, 0) > 0)
			close(answer(board->listener));
	}
	stop_end(0);
	stop_end(1);
	for (unsigned fault = 0; fault < FAULTS; fault++)
		printf("%-15s%6u faults%6u resets\n", faults[fault].name, faults[fault].done, faults[fault].resets);
	printf("%" PRIu64 " faults in %" PRIu64 " rounds, %" PRIu64 " bad; %" PRIu64
	       "%% on a stream that bypassed the kernel\n",
	       done, seed - first_seed, findings, 100 * fast / most(done, 1));
	return findings || 100 * fast < least_fast * done;
}
