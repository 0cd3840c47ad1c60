#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "rstream/base/clock.h"
#include "rstream/policy/lifetimes.h"

enum { PORTS = 1 << 14 };

static const uint64_t NOW = 100 * SECOND;

static void live(struct history *history, unsigned streams, uint64_t calls, uint64_t on_link)
{
	while (streams--) {
		if (calls >= FIRST_COUNT)
			history_add_calls(history, calls, NOW);
		history_add_life(history, calls, on_link, on_link);
	}
}

static struct thresholds when(const struct history *history)
{
	return history_thresholds(history, 0, NOW);
}

static bool searches(const struct history *history, uint32_t port)
{
	return history_thresholds(history, 80 << 16 | 2 * port, NOW).search != THRESHOLD_NEVER;
}

static void short_lives_never_make_a_service_busy(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 10000, FIRST_COUNT - 1, 0);
	assert_int_equal(when(&history).ask, THRESHOLD_NEVER);
	assert_int_equal(when(&history).search, THRESHOLD_NEVER);
}

static void the_calls_of_a_pool_add_up(void **state)
{
	struct history history = { 0 };

	(void)state;
	history_add_calls(&history, 100000, NOW);
	assert_int_equal(when(&history).ask, THRESHOLD_NEVER);
	for (int i = 0; i < 32; i++)
		history_add_calls(&history, FIRST_COUNT, NOW);
	assert_int_equal(when(&history).ask, FIRST_COUNT);
	assert_int_equal(when(&history).search, FIRST_COUNT);
}

static void streams_move_at_once_only_while_lives_are_long(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 10, 40, 0);
	assert_int_equal(when(&history).ask, 1);
	live(&history, 8, 2, 0);
	assert_true(when(&history).ask > 40);
	assert_int_equal(when(&history).search, THRESHOLD_NEVER);
	for (int i = 0; i < 100; i++) {
		live(&history, 1, 100000, 0);
		assert_true(when(&history).ask > 40);
		live(&history, 9, 2, 0);
	}
	live(&history, 8, 40, 0);
	assert_int_equal(when(&history).ask, 1);
}

static void a_quiet_service_is_forgotten(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 10, 40, 0);
	assert_int_equal(history_thresholds(&history, 0, NOW + 10 * SECOND).ask, THRESHOLD_NEVER);
	history_add_calls(&history, 40, NOW + 10 * SECOND);
	assert_int_equal(history_thresholds(&history, 0, NOW + 10 * SECOND).ask, THRESHOLD_NEVER);
}

static void searches_grow_rare_and_both_ends_still_agree(void **state)
{
	struct history fresh = { 0 }, weary;
	unsigned count = 0;

	(void)state;
	live(&fresh, 10, 40, 0);
	weary = fresh;
	for (int i = 0; i < 10; i++)
		history_add_search(&fresh);
	for (int i = 0; i < 100000; i++)
		history_add_search(&weary);
	for (uint32_t port = 0; port < PORTS; port++) {
		count += searches(&weary, port);
		assert_true(!searches(&weary, port) || searches(&fresh, port));
	}
	assert_in_range(count, PORTS / 2048, PORTS / 512);
}

/* Both ends of a connection must search, and each worker knows only of its own few connections. */
static void a_server_meets_all_of_its_workers(void **state)
{
	enum { WORKERS = 64, ROUNDS = 60 };
	struct history server = { 0 }, workers[WORKERS] = { 0 };
	bool met[WORKERS] = { false };
	unsigned strangers = WORKERS;

	(void)state;
	for (uint32_t port = 0; port < WORKERS * ROUNDS; port++) {
		unsigned number = port % WORKERS;
		bool accepts = !met[number] && searches(&server, port);
		bool knocks = !met[number] && searches(&workers[number], port);

		if (accepts)
			history_add_search(&server);
		if (knocks)
			history_add_search(&workers[number]);
		/* Half of the connections end too soon. */
		if (accepts && knocks && port % 7 % 2) {
			history_add_new_peer(&server);
			met[number] = true;
			strangers--;
		}
		live(&server, 1, 60, met[number] ? 56 : 0);
		live(&workers[number], 1, 60, met[number] ? 56 : 0);
	}
	assert_in_range(strangers, 0, WORKERS / 16);
}

static void a_server_that_hands_its_streams_on_seldom_answers(void **state)
{
	struct history history = { 0 };
	unsigned answered = 0;

	(void)state;
	live(&history, 10, 40, 36);
	for (int i = 0; i < 6400; i++) {
		bool answers = when(&history).answer == 1;

		answered += answers;
		live(&history, 1, 3, answers);
	}
	assert_in_range(answered, 50, 110);
}

static void remote_streams_move_by_how_long_the_last_ones_lived(void **state)
{
	struct history history = { 0 };
	struct remote_life life = { .calls = 150, .on_trunk = true };

	(void)state;
	assert_false(history_postpones(&history, &life) || history_hastens(&history, &life));
	history_add_remote_life(&history, &life, NOW);
	assert_true(history_postpones(&history, &life));
	assert_false(history_postpones(&history, &(struct remote_life){ .calls = 300 }));
	for (int i = 0; i < 4; i++)
		history_add_remote_life(&history, &(struct remote_life){ .on_link = 100000 }, NOW);
	assert_true(history_hastens(&history, &life));
}

static void idle_services_do_not_push_out_a_busy_one(void **state)
{
	static struct services services;
	struct tuple tuple = { .peer_port = 80 };

	(void)state;
	live(services_find(&services, &tuple, true), 10, 40, 0);
	for (unsigned port = 1000; port < 1000 + 2 * MOST_SERVICES; port++)
		assert_int_equal(services_find(&services, &(struct tuple){ .peer_port = port }, true)->lives, 0);
	assert_int_equal(when(services_find(&services, &tuple, true)).ask, 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(short_lives_never_make_a_service_busy),
		cmocka_unit_test(the_calls_of_a_pool_add_up),
		cmocka_unit_test(streams_move_at_once_only_while_lives_are_long),
		cmocka_unit_test(a_quiet_service_is_forgotten),
		cmocka_unit_test(searches_grow_rare_and_both_ends_still_agree),
		cmocka_unit_test(a_server_meets_all_of_its_workers),
		cmocka_unit_test(a_server_that_hands_its_streams_on_seldom_answers),
		cmocka_unit_test(remote_streams_move_by_how_long_the_last_ones_lived),
		cmocka_unit_test(idle_services_do_not_push_out_a_busy_one),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
