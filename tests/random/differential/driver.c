/* Runs each script on a pair of plain processes, then on a pair under the interposer, and reports the first difference.
 */

#include "tests/random/differential/script.h"

static const char usage[] =
	"usage: differential [OPTION...]\n"
	"  --preload LIBRARY   the interposer; without one, the kernel is compared with itself\n"
	"  --seed N            of the first script (1); script N is the same in every run\n"
	"  --count N           scripts to run (1000)\n"
	"  --repeat N          run each script so many times, to catch a race again (1)\n"
	"  --seconds N         stop early after so long\n"
	"  --findings N        stop after so many differences (1)\n"
	"  --mortal PERCENT    of scripts whose ends may exit and exec, in new processes (10)\n"
	"  --fast PERCENT      fail unless so many reads came by a fast path (0)\n"
	"  --patience MS       how long something may take to arrive (20000)\n"
	"  --shrink TRIES      drop each step without which a script still fails, in so many tries\n"
	"  --hold SECONDS      keep the processes of a failed script, for a debugger";

static struct {
	const char *preload;
	uint64_t seed, count, repeat, seconds, findings, mortal, fast, patience, shrink, hold;
} options = { .seed = 1, .count = 1000, .repeat = 1, .findings = 1, .mortal = 10, .patience = 20000 };

struct pair {
	const char *preload;
	struct board *board;
	int board_fd;
	pid_t ends[2];
};

static struct pair reference, subject;

static void pair_start(struct pair *pair)
{
	struct board *board = pair->board;

	board->started = board->finished = board->arrivals = 0;
	board->driver = getpid();
	board->patience = options.patience;
	ends_start(pair->ends, pair->preload, pair->board_fd, &board->listeners);
}

/* NULL, or how the script failed. */
static const char *pair_run(struct pair *pair, const struct script *script)
{
	struct board *board = pair->board;
	uint64_t deadline = clock_now() + 2 * options.patience * MILLISECOND + SECOND;

	if (!pair->ends[0])
		pair_start(pair);
	board->script = *script;
	board->progress[0] = board->progress[1] = 0;
	memset(board->ends, 0, sizeof(board->ends));
	for (unsigned i = 0; i < script->count; i++)
		board->seen[i][0][0] = board->seen[i][1][0] = 0;
	word_set(&board->started, board->started + 1);
	return ends_await(pair->ends, &board->finished, board->started, deadline)
		       ?: board->finished == ABANDONED ? "the results differ"
						       : NULL;
}

static const char *compare(const struct script *script)
{
	if (pair_run(&reference, script)) {
		memset(subject.board->seen, 0, sizeof(subject.board->seen));
		return "the kernel does not do what the model says";
	}
	memcpy(subject.board->expected, reference.board->seen, script->count * sizeof(reference.board->seen[0]));
	return pair_run(&subject, script);
}

static void stop_both(void)
{
	ends_stop(reference.ends);
	ends_stop(subject.ends);
}

static void print_outcomes(const char *label, outcome pair[2])
{
	printf("%s%s%s%s\n", label, pair[0], *pair[0] && *pair[1] ? " | " : "", pair[1]);
}

static void report(struct board *ours, struct board *theirs, const char *failure)
{
	const struct script *script = &theirs->script;
	struct board *failed = theirs->finished == theirs->started ? ours : theirs;
	unsigned reached = least(failed->ends[0].next_step, failed->ends[1].next_step);

	printf("script %" PRIu64 " (%u connections%s): %s\n", script->seed, script->connections,
	       script->mortal ? ", mortal" : "", failure);
	for (unsigned i = 0; i < least(reached, script->count); i++) {
		bool same =
			!strcmp(ours->seen[i][0], theirs->seen[i][0]) && !strcmp(ours->seen[i][1], theirs->seen[i][1]);

		if (same && !*theirs->seen[i][0] && !*theirs->seen[i][1] && script->steps[i].size && i + 1 < reached)
			continue;
		printf("%4u  ", i);
		step_print(&script->steps[i], stdout);
		print_outcomes(": ", theirs->seen[i]);
		if (!same && failed == ours) {
			print_outcomes("      but here: ", ours->seen[i]);
			break;
		}
	}
	fflush(stdout);
}

static const char *fails_again(const struct script *script)
{
	const char *failure = NULL;

	if (subject.board->finished != subject.board->started || reference.board->finished != reference.board->started)
		stop_both();
	for (uint64_t tries = 0; tries < options.shrink && !failure; tries++)
		failure = compare(script);
	return failure;
}

/* A race may not show again, so the boards of the last failure are kept. */
static void shrink(struct script *script, const char *failure)
{
	static struct board ours, theirs;
	const char *again;

	ours = *subject.board;
	theirs = *reference.board;
	script->count = least(script->count, least(ours.ends[0].next_step, ours.ends[1].next_step));
	for (unsigned i = script->count; i-- > 0;) {
		struct script shorter = *script;

		memmove(&shorter.steps[i], &shorter.steps[i + 1], (--shorter.count - i) * sizeof(struct step));
		if ((again = fails_again(&shorter))) {
			*script = shorter;
			failure = again;
			ours = *subject.board;
			theirs = *reference.board;
		}
	}
	report(&ours, &theirs, failure);
}

static bool passes(uint64_t seed)
{
	struct script script;

	script_generate(&script, seed, options.mortal);
	const char *failure = compare(&script);

	for (uint64_t run = 1; run < options.repeat && !failure; run++)
		failure = compare(&script);
	if (!failure)
		return true;
	if (options.shrink)
		shrink(&script, failure);
	else
		report(subject.board, reference.board, failure);
	printf("replay: --seed %" PRIu64 " --count 1 --mortal %" PRIu64 "; the ends are processes %d and %d\n", seed,
	       options.mortal, subject.ends[0], subject.ends[1]);
	fflush(stdout);
	pause_for(options.hold * SECOND);
	stop_both();
	return false;
}

static void parse(int count, char **arguments)
{
	const struct number_option numbers[] = {
		{ "seed", &options.seed },
		{ "repeat", &options.repeat },
		{ "seconds", &options.seconds },
		{ "count", &options.count },
		{ "findings", &options.findings },
		{ "mortal", &options.mortal },
		{ "fast", &options.fast },
		{ "patience", &options.patience },
		{ "shrink", &options.shrink },
		{ "hold", &options.hold },
		{ NULL, NULL },
	};

	options.preload = parse_options(count, arguments, numbers, usage);
}

int main(int count, char **arguments)
{
	uint64_t scripts = 0, findings = 0;

	if (count == 4 && (!strcmp(arguments[1], "act") || !strcmp(arguments[1], "resume")))
		actor_main(atoi(arguments[2]), atoi(arguments[3]), arguments[1][0] == 'r');
	parse(count, arguments);
	isolate_network();
	reference.board = shared_new(sizeof(struct board), &reference.board_fd);
	subject.board = shared_new(sizeof(struct board), &subject.board_fd);
	subject.board->compare = true;
	subject.preload = options.preload;
	uint64_t deadline = deadline_after(options.seconds);

	while (scripts < options.count && findings < options.findings && clock_left(deadline))
		findings += !passes(options.seed + scripts++);
	stop_both();

	const struct tally *tally = &subject.board->tally;
	uint64_t fast = 100 * tally->fast_reads / most(tally->reads, 1);

	printf("%" PRIu64 " scripts, %" PRIu64 " differences; %" PRIu64 "%% of %" PRIu64 " reads and %" PRIu64
	       "%% of the bytes bypassed the kernel; %" PRIu64 " forced upgrades, %" PRIu64 " forced hand-backs\n",
	       scripts, findings, fast, tally->reads, 100 * tally->fast_bytes / most(tally->bytes, 1), tally->upgrades,
	       tally->hand_backs);
	return findings || fast < options.fast;
}
