/* The service thread's timers, against a plain array. */
#include "rstream/base/clock.h"
#include "rstream/base/loop.h"
#include "tests/lib/unit.h"

enum { TIMERS = 500, CHANGES = 2000, ROUNDS = 20 };

static struct timer timers[TIMERS];
static uint64_t expected[TIMERS];

static uint64_t earliest_expected(void)
{
	uint64_t due = NEVER;

	for (int i = 0; i < TIMERS; i++)
		due = least(due, expected[i]);
	return due;
}

static void change_one(void)
{
	long index = random() % TIMERS;

	expected[index] = random() % 3 ? (uint64_t)(1 + random() % 1000) : NEVER;
	loop_schedule(&timers[index], expected[index]);
}

static void fire(struct timer *timer)
{
	assert_true(expected[timer - timers] != NEVER && expected[timer - timers] == earliest_expected());
	expected[timer - timers] = NEVER;
	change_one();
}

TEST(timers_fire_in_order_however_they_are_moved)
{
	assert_int_equal(loop_open(), 0);
	for (int i = 0; i < TIMERS; i++) {
		timers[i].fire = fire;
		expected[i] = NEVER;
	}
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < CHANGES; i++)
			change_one();
		while (earliest_expected() != NEVER)
			loop_turn();
	}
	loop_close();
}

int main(void)
{
	return unit_run("timer", NULL, NULL);
}
