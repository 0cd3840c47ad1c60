/*
 * The model checker. It visits every state of some small scenarios, and follows random runs through larger ones. An
 * argument names the only medium to try. LONG=1 goes deeper.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/model/session/search.h"

enum { RUNS = 40000, LONG_RUNS = 1000000, MOST_DISTURBANCES = 5 };

static const char *const names[MEDIA] = { "shm", "fabric", "trunk" };

static const struct scenario small[] = {
	{ MEDIUM_SHM, { 2, 1 }, .disturbances = 1, .crowded = true },
	{ MEDIUM_SHM, { 2, 0 }, .disturbances = 1, .preemptions = 1 },
	{ MEDIUM_SHM, { 4, 0 }, .disturbances = 2, .upgraded = true },
	{ MEDIUM_FABRIC, { 2, 0 }, .disturbances = 1, .crowded = true },
	{ MEDIUM_FABRIC, { 1, 1 }, .disturbances = 1, .preemptions = 1, .upgraded = true },
	{ MEDIUM_FABRIC, { 1, 0 }, .disturbances = 2, .upgraded = true },
	{ MEDIUM_FABRIC, { 2, 1 }, .disturbances = 1, .upgraded = true, .durable = true },
	{ MEDIUM_TRUNK, { 1, 0, 1, 0 }, .upgraded = true },
};

static const struct scenario large[] = {
	{ MEDIUM_SHM, { 3, 1 }, .disturbances = 1, .preemptions = 2, .crowded = true },
	{ MEDIUM_SHM, { 2, 1 }, .disturbances = 2, .preemptions = 1, .upgraded = true },
	{ MEDIUM_SHM, { 1, 0 }, .disturbances = 3, .upgraded = true },
	{ MEDIUM_FABRIC, { 2, 1 }, .disturbances = 1, .crowded = true },
	{ MEDIUM_FABRIC, { 2, 0 }, .disturbances = 2, .upgraded = true },
	{ MEDIUM_FABRIC, { 1, 0 }, .disturbances = 3, .upgraded = true },
	{ MEDIUM_TRUNK, { 1, 0, 1, 0 }, .disturbances = 1, .upgraded = true },
};

static void on_failed_check(int signal)
{
	(void)signal;
	object("a check in the core fails"); // NOLINT(bugprone-signal-handler,cert-*): abort raises it synchronously
}

static void visit_all(enum medium medium, const struct scenario *scenarios, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		scenario = scenarios[i];
		if (scenario.medium == medium)
			printf("# %llu states\n", (unsigned long long)search_all());
	}
}

static void follow_runs(enum medium medium, unsigned count)
{
	while (count--) {
		scenario = (struct scenario){ .medium = medium, .crowded = search_random(2) };
		scenario.upgraded = search_random(2);
		scenario.durable = medium == MEDIUM_FABRIC && search_random(2);
		scenario.disturbances = 1 + search_random(MOST_DISTURBANCES);
		for (unsigned end = 0; end < end_count(); end++)
			scenario.bytes[end] = search_random(MOST_BYTES + 1);
		search_one_run();
	}
}

static bool covers(const char *what, unsigned which, uint64_t wanted, uint64_t seen)
{
	if (wanted & ~seen)
		printf("# not covered: %s %u, bits %#llx\n", what, which, (unsigned long long)(wanted & ~seen));
	return !(wanted & ~seen);
}

static bool has_covered_all(void)
{
	/* These two come only from programs that the model rules out; epoch_test.c has them. */
	uint64_t unseen = UINT64_C(1) << EVENT_READ_UNSEEN | UINT64_C(1) << EVENT_WRITTEN_UNSEEN;
	bool all = covers("events", 0, (UINT64_C(1) << EVENT_KINDS) - 1 - unseen, coverage.events);

	all &= covers("actions", 0, (UINT64_C(1) << ACTION_KINDS) - 1, coverage.actions);
	for (unsigned state = 0; state < TX_STATES; state++)
		all &= covers("moves from tx state", state, epoch_tx_moves[state], coverage.tx_moves[state]);
	for (unsigned state = 0; state < RX_STATES; state++)
		all &= covers("moves from rx state", state, epoch_rx_moves[state], coverage.rx_moves[state]);
	return all;
}

int main(int argc, char **argv)
{
	const char *setting = getenv("LONG");
	bool deep = setting && strcmp(setting, "1") == 0;

	signal(SIGABRT, on_failed_check);
	printf("1..%d\n", argc > 1 ? 1 : MEDIA + 1);
	for (enum medium medium = 0; medium < MEDIA; medium++) {
		if (argc > 1 && strcmp(argv[1], names[medium]) != 0)
			continue;
		follow_runs(medium, deep ? LONG_RUNS : RUNS);
		visit_all(medium, small, ARRAY_LENGTH(small));
		if (deep)
			visit_all(medium, large, ARRAY_LENGTH(large));
		printf("ok - nothing goes wrong on %s\n", names[medium]);
	}
	if (argc > 1)
		return EXIT_SUCCESS;

	bool all = has_covered_all();

	printf("%s - every move, event and action is covered\n", all ? "ok" : "not ok");
	return all ? EXIT_SUCCESS : EXIT_FAILURE;
}
