/* The rules for spinning and batching, in made-up time. */
#include "rstream/policy/batching.h"
#include "rstream/policy/cost.h"
#include "rstream/policy/spinning.h"
#include "tests/lib/unit.h"

#define USUAL (50 * MICROSECOND)

enum { ROUNDS = 2000 };

static struct crowd crowd;
static struct spin_record record;

static int reset(void **state)
{
	(void)state;
	crowd = (struct crowd){ 0 };
	record = (struct spin_record){ 0 };
	return 0;
}

static const struct crowd_round fair = { .turns = 100, .yielders = 100 }, starved = { .turns = 3000, .yielders = 100 };

/* Returns for how long they must then sleep. */
static uint64_t starve_threads(uint64_t now)
{
	for (int i = 0; i < ROUNDS; i++)
		assert_true(crowd_judge(&crowd, starved, 10 * MILLISECOND, now));
	assert_true(crowd_must_sleep(&crowd, now));
	return load_relaxed(&crowd.sleeps_until) - now;
}

TEST_WITH(threads_that_get_fair_turns_go_on_yielding, reset, NULL)
{
	for (int i = 0; i < 100 * ROUNDS; i++)
		assert_true(
			crowd_judge(&crowd, i % 20 ? fair : starved, i % 20 ? MILLISECOND : 10 * MILLISECOND, SECOND));
	assert_false(crowd_must_sleep(&crowd, SECOND));
}

TEST_WITH(a_hog_is_not_a_crowd, reset, NULL)
{
	assert_false(crowd_judge(&crowd, (struct crowd_round){ .turns = 5, .yielders = 2 }, 3 * MILLISECOND, SECOND));
}

TEST_WITH(starved_threads_sleep_together_and_try_again_ever_more_seldom, reset, NULL)
{
	uint64_t now = 100 * SECOND, first = starve_threads(now);

	assert_false(crowd_must_sleep(&crowd, now += first));

	uint64_t second = starve_threads(now);

	assert_true(second > first);
	assert_false(crowd_must_sleep(&crowd, now += second));
	assert_int_equal(starve_threads(now + 10 * SECOND), first);
}

static bool has_time(uint64_t spun, bool peer_waking, bool on_fabric)
{
	struct spin spin = { .peer_waking = peer_waking, .began = SECOND, .now = SECOND + spun };

	return spinning_has_time(&spin, &record, USUAL, on_fabric);
}

TEST_WITH(a_spin_lasts_longer_if_the_peer_may_be_asleep, reset, NULL)
{
	assert_true(has_time(USUAL - 1, false, false));
	assert_false(has_time(USUAL, false, false));
	assert_true(has_time(2 * USUAL, true, false));
	assert_true(has_time(2 * USUAL, false, true));
	assert_false(has_time(4 * USUAL, true, true));
}

TEST_WITH(lost_spins_are_sat_out_both_in_waits_and_in_time, reset, NULL)
{
	for (int losses = 0; losses < 4; losses++) {
		assert_false(spinning_is_in_doubt(&record, &crowd));
		has_time(USUAL, false, false);
	}
	assert_true(spinning_is_in_doubt(&record, &crowd));
	for (int waits = 0; waits < ROUNDS; waits++)
		assert_false(spinning_is_allowed(&record, &crowd, SECOND + USUAL));
	assert_false(spinning_is_allowed(&record, &crowd, 2 * SECOND));
	assert_true(spinning_is_allowed(&record, &crowd, 2 * SECOND));
}

TEST_WITH(a_thread_that_lost_its_core_retreats_and_returns, reset, NULL)
{
	struct spin spin = { .now = SECOND };
	struct crowd_round alone = { .yielders = 1 };
	uint64_t after = SECOND + MILLISECOND;

	record.sharing = true;
	assert_int_equal(spinning_judge_yield(&spin, &record, &crowd, alone, SECOND + MICROSECOND), YIELD_SPIN_ON);
	assert_int_equal(spinning_judge_yield(&spin, &record, &crowd, alone, after), YIELD_WAS_LONG);
	/* With no switch, it was the machine that stalled. */
	assert_true(spinning_judge_long_yield(&spin, &record, 0, after));
	assert_false(spinning_judge_long_yield(&spin, &record, 1, after));
	assert_false(spinning_is_allowed(&record, &crowd, after + MILLISECOND - 1));
	assert_true(spinning_is_allowed(&record, &crowd, after + SECOND));
	assert_false(spinning_is_in_doubt(&record, &crowd));
}

TEST(a_write_pays_once_for_the_waits_before_it)
{
	struct cost_debt debt = { 0 };
	struct write_cost cost = { 0 };

	cost_add(&debt, COST_SLEEP);
	cost_add_absence(&debt, 10 * MICROSECOND);
	cost_charge_write(&debt, &cost);
	cost_charge_write(&debt, &cost);
	assert_int_equal(cost.writes, 2);
	assert_int_equal(cost.total, COST_SLEEP + COST_TURN);
}

/* Writes a microsecond apart, with so many bytes read after each. Returns how many were expected to be followed. */
static unsigned count_held(struct batch *batch, unsigned writes, unsigned read, uint64_t now)
{
	unsigned held = 0;

	for (uint64_t i = 0; i < writes; i++)
		held += batching_expects_more(batch, batch, i * read, 0, now + i * MICROSECOND);
	return held;
}

TEST(answers_leave_at_once_and_a_stream_of_writes_is_batched)
{
	assert_int_equal(count_held(&(struct batch){ 0 }, 100, 64, SECOND), 0);
	assert_int_equal(count_held(&(struct batch){ 0 }, 100, 0, SECOND), 97);
}

TEST(a_burst_that_met_the_timer_is_not_held_again)
{
	struct batch batch = { 0 };

	assert_true(count_held(&batch, 10, 0, SECOND));
	assert_false(count_held(&batch, 10, 0, 2 * SECOND));
}

TEST(the_answer_to_the_last_event_ends_the_batch)
{
	struct batch batch = batching_for_events(40);

	assert_int_equal(batching_enough_frames(&batch, 0, 0), 20);
	assert_int_equal(count_held(&batch, 40, 64, SECOND), 39);
}

TEST(only_the_first_frame_moves_the_timer)
{
	assert_true(batching_moves_backstop(1, SECOND + MICROSECOND, SECOND));
	assert_false(batching_moves_backstop(2, SECOND + MICROSECOND, SECOND));
	assert_false(batching_moves_backstop(1, SECOND + BATCH_BACKSTOP, SECOND));
	assert_true(batching_moves_backstop(2, 0, SECOND));
	assert_true(batching_is_due(2, SECOND + MICROSECOND, SECOND));
	assert_false(batching_is_due(2, SECOND + BATCH_BACKSTOP, SECOND));
}

int main(void)
{
	return unit_run("waiting", NULL, NULL);
}
