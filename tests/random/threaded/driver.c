/* Runs each threaded script on a pair of plain processes, then on a pair under the interposer, in several jobs at once.
 */

#include "tests/random/threaded/board.h"

static const char usage[] =
	"usage: threaded [OPTION...]\n"
	"  --preload LIBRARY   the interposer; without one, the kernel is compared with itself\n"
	"  --seed N            of the first script (1); with the same options, script N is the same in every run\n"
	"  --count N           scripts to run (1000)\n"
	"  --repeat N          run each script so many times, to catch a race again (1)\n"
	"  --jobs N            scripts at a time (4)\n"
	"  --streams N         a script has from N/4 to N streams, 32 at most; by default from one to three\n"
	"  --mortal PERMILLE   of scripts in which an end exits, execs or is killed, in a new process (50)\n"
	"  --without SUM       leave out 1 signals, 2 dups, 4 stops, 8 hand-backs, 16 forks, 32 exec, 64 escapes,\n"
	"                      128 the last close under running threads\n"
	"  --fast PERCENT      fail unless so many bytes bypassed the kernel (51 with an interposer)\n"
	"  --seconds N         stop early after so long\n"
	"  --findings N        stop after so many differences (1)\n"
	"  --patience MS       how long a script may take (30000)\n"
	"  --hold SECONDS      keep the processes of a failed script, for a debugger";

enum { MAX_JOBS = 64, MOST_BYTES = 51 };

static struct {
	const char *preload;
	struct plan_limits limits;
	uint64_t seed, count, repeat, jobs, fast, seconds, findings, patience, hold;
} options = { .limits.mortal = 50,
	      .seed = 1,
	      .count = 1000,
	      .repeat = 1,
	      .jobs = 4,
	      .fast = UINT64_MAX,
	      .findings = 1,
	      .patience = 30000 };

/* Shared by the jobs. */
static struct {
	_Atomic uint64_t taken, scripts, findings;
	_Atomic uint64_t bytes, fast_bytes, acts, fast_acts;
} * totals;

struct pair {
	const char *preload;
	struct board *board;
	int board_fd;
	pid_t ends[2];
	uint64_t deadline;
};

static struct pair reference, subject;

static void pair_create(struct pair *pair, const char *preload)
{
	uint64_t dice = 1;

	pair->preload = preload;
	pair->board = shared_new(sizeof(struct board), &pair->board_fd);
	for (unsigned at = 0; at < LANE_SIZE; at++) {
		uint8_t value = random_next(&dice) % (1 << LANE_SHIFT);

		for (unsigned lane = 0; lane < LANES; lane++)
			pair->board->lanes[lane][at] = lane << LANE_SHIFT | value;
	}
}

/* NULL, or why the word does not get there. */
static const char *pair_await(const struct pair *pair, _Atomic uint32_t *word, uint32_t value)
{
	return ends_await(pair->ends, word, value, pair->deadline);
}

/* The end stays stopped through the next act, unless that takes longer than the stall. */
static const char *stop_an_end(const struct pair *pair, unsigned index)
{
	struct board *board = pair->board;
	const struct act *act = &board->plan.acts[index];
	const char *failure = pair_await(pair, &board->now.ready, 2) ?: pair_await(pair, &board->now.acts_done, index);

	if (failure)
		return failure;
	board_take_turn(board, index);
	kill(board->now.pids[act->end], SIGSTOP);
	/* A stop takes a moment. Only an end that is not mortal is our child, and can be waited for. */
	waitid(P_PID, board->now.pids[act->end], &(siginfo_t){ 0 }, WSTOPPED | WEXITED | WNOWAIT);
	word_add(&board->now.acts_done);
	word_await(&board->now.acts_done, index + 2, clock_now() + act->stall * MICROSECOND);
	kill(board->now.pids[act->end], SIGCONT);
	return NULL;
}

static const char *pair_run(struct pair *pair, const struct plan *plan)
{
	struct board *board = pair->board;
	const char *failure = NULL;

	if (!pair->ends[0]) {
		board->started = 0;
		ends_start(pair->ends, pair->preload, pair->board_fd, &board->listeners);
	}
	pair->deadline = clock_now() + options.patience * MILLISECOND;
	board->plan = *plan;
	memset(&board->now, 0, sizeof(board->now));
	word_add(&board->started);
	for (unsigned i = 0; i < plan->act_count && !failure; i++)
		if (plan->acts[i].kind == ACT_STOP)
			failure = stop_an_end(pair, i);
	return failure ?: pair_await(pair, &board->now.finished, 2);
}

static bool is_on_fabric(void)
{
	return options.preload && transport_is_fabric();
}

static void report(const struct pair *pair, const char *failure)
{
	const struct plan *plan = &pair->board->plan;

	printf("script %" PRIu64 "%s: %s\n", plan->seed, pair == &reference ? ", on kernel TCP" : "", failure);
	plan_print(plan, stdout);
	verdict_print_flows(pair->board, stdout);
	printf("replay: --seed %" PRIu64 " --count 1 --repeat 1000 --mortal %" PRIu64 " --streams %" PRIu64
	       " --without %" PRIu64 "; the ends are processes %d and %d\n",
	       plan->seed, options.limits.mortal, options.limits.streams, options.limits.without,
	       pair->board->now.pids[0], pair->board->now.pids[1]);
	fflush(stdout);
}

static void tally(const struct board *board)
{
	for (unsigned i = 0; i < 2 * board->plan.stream_count; i++) {
		totals->bytes += board->now.flows[i / 2][i % 2].received;
		totals->fast_bytes += board->now.flows[i / 2][i % 2].bypassed;
	}
	totals->acts += board->now.acts;
	totals->fast_acts += board->now.fast_acts;
}

static void compare(const struct plan *plan)
{
	struct pair *pair = &reference;
	const char *failure = pair_run(pair, plan) ?: verdict_on(pair->board, false);

	if (!failure) {
		pair = &subject;
		failure = pair_run(pair, plan) ?: verdict_on(pair->board, is_on_fabric());
		failure = failure ?: verdict_beside(subject.board, reference.board, is_on_fabric());
		tally(subject.board);
	}
	if (!failure)
		return;
	totals->findings++;
	report(pair, failure);
	pause_for(options.hold * SECOND);
	ends_stop(pair->ends);
}

static _Noreturn void run_job(void)
{
	static char buffer[1 << 16];
	uint64_t deadline = deadline_after(options.seconds);
	struct plan plan;

	/* A report goes out in one piece. */
	setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
	isolate_network();
	pair_create(&reference, NULL);
	pair_create(&subject, options.preload);
	while (totals->findings < options.findings && clock_left(deadline)) {
		uint64_t run = totals->taken++;

		if (run >= options.count * options.repeat)
			break;
		plan_generate(&plan, options.seed + run / options.repeat, &options.limits);
		compare(&plan);
		totals->scripts++;
	}
	ends_stop(reference.ends);
	ends_stop(subject.ends);
	_exit(0);
}

static void parse(int count, char **arguments)
{
	const struct number_option numbers[] = {
		{ "seed", &options.seed },
		{ "count", &options.count },
		{ "repeat", &options.repeat },
		{ "jobs", &options.jobs },
		{ "streams", &options.limits.streams },
		{ "mortal", &options.limits.mortal },
		{ "without", &options.limits.without },
		{ "fast", &options.fast },
		{ "seconds", &options.seconds },
		{ "findings", &options.findings },
		{ "patience", &options.patience },
		{ "hold", &options.hold },
		{ NULL, NULL },
	};

	options.preload = parse_options(count, arguments, numbers, usage);
	if (options.limits.streams > MAX_STREAMS || !options.jobs || options.jobs > MAX_JOBS)
		fail("%s", usage);
	if (options.fast == UINT64_MAX)
		options.fast = options.preload ? MOST_BYTES : 0;
}

int main(int count, char **arguments)
{
	if (count == 4 && !strcmp(arguments[1], "act"))
		end_main(atoi(arguments[2]), atoi(arguments[3]));
	if (count == 2 && !strcmp(arguments[1], "leave"))
		return 0;
	parse(count, arguments);
	totals = shared_new(sizeof(*totals), NULL);
	bool completed = run_jobs(options.jobs, run_job);
	uint64_t fast = 100 * totals->fast_bytes / most(totals->bytes, 1);

	printf("%" PRIu64 " scripts, %" PRIu64 " differences; %" PRIu64 "%% of %" PRIu64
	       " bytes bypassed the kernel; %" PRIu64 "%% of %" PRIu64 " acts met a stream on a link\n",
	       totals->scripts, totals->findings, fast, totals->bytes, 100 * totals->fast_acts / most(totals->acts, 1),
	       totals->acts);
	return !completed || totals->findings || fast < options.fast;
}
