#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "rstream/base/clock.h"
#include "rstream/stream/eagerness.h"

enum { PORTS = 1 << 14 };

static const uint64_t NOW = 100 * SECOND;

static void live(struct history *history, unsigned streams, uint64_t calls, uint64_t on_link)
{
	while (streams--) {
		if (calls >= EAGERNESS_FIRST_COUNT)
			history_add_calls(history, calls, NOW);
		if (on_link)
			history_add_shortcut(history);
		history_add_life(history, calls, on_link, on_link);
	}
}

static struct eagerness when(const struct history *history)
{
	return eagerness_of(history, 0, NOW);
}

static bool searches(const struct history *history, uint32_t port)
{
	return eagerness_of(history, 80 << 16 | 2 * port, NOW).search != EAGERNESS_NEVER;
}

static void short_lives_never_make_a_service_busy(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 10000, EAGERNESS_FIRST_COUNT - 1, 0);
	assert_int_equal(when(&history).wish, EAGERNESS_NEVER);
	assert_int_equal(when(&history).search, EAGERNESS_NEVER);
}

static void the_calls_of_a_pool_add_up(void **state)
{
	struct history history = { 0 };

	(void)state;
	history_add_calls(&history, 100000, NOW);
	assert_int_equal(when(&history).wish, EAGERNESS_NEVER);
	for (int i = 0; i < 32; i++)
		history_add_calls(&history, EAGERNESS_FIRST_COUNT, NOW);
	assert_int_equal(when(&history).wish, EAGERNESS_FIRST_COUNT);
	assert_int_equal(when(&history).search, EAGERNESS_FIRST_COUNT);
}

static void streams_move_at_once_only_while_lives_are_long(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 10, 40, 0);
	assert_int_equal(when(&history).wish, 1);
	live(&history, 8, 2, 0);
	assert_true(when(&history).wish > 40);
	assert_int_equal(when(&history).search, EAGERNESS_NEVER);
	for (int i = 0; i < 100; i++) {
		live(&history, 1, 100000, 0);
		assert_true(when(&history).wish > 40);
		live(&history, 9, 2, 0);
	}
	live(&history, 8, 40, 0);
	assert_int_equal(when(&history).wish, 1);
}

static void a_quiet_service_is_forgotten(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 10, 40, 0);
	assert_int_equal(eagerness_of(&history, 0, NOW + 10 * SECOND).wish, EAGERNESS_NEVER);
	history_add_calls(&history, 40, NOW + 10 * SECOND);
	assert_int_equal(eagerness_of(&history, 0, NOW + 10 * SECOND).wish, EAGERNESS_NEVER);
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

static void streams_search_late_while_shortcuts_are_found(void **state)
{
	struct history history = { 0 };

	(void)state;
	live(&history, 20, 40, 36);
	assert_true(when(&history).search > 40);
	live(&history, 4, 40, 0);
	assert_true(when(&history).search < EAGERNESS_FIRST_COUNT);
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

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(short_lives_never_make_a_service_busy),
		cmocka_unit_test(the_calls_of_a_pool_add_up),
		cmocka_unit_test(streams_move_at_once_only_while_lives_are_long),
		cmocka_unit_test(a_quiet_service_is_forgotten),
		cmocka_unit_test(searches_grow_rare_and_both_ends_still_agree),
		cmocka_unit_test(streams_search_late_while_shortcuts_are_found),
		cmocka_unit_test(a_server_that_hands_its_streams_on_seldom_answers),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
