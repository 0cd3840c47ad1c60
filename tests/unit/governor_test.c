/* The governor's verdicts on made-up traffic, in made-up time. */
#include <setjmp.h>
#include <stdarg.h>

#include "rstream/base/clock.h"
#include "rstream/policy/comparison.h"
#include "rstream/policy/governor.h"
#include "rstream/policy/sizes.h"

#include <cmocka.h>

#define NEAR (50 * MICROSECOND)

static const struct traffic small = { 1000, 64000 };

struct world {
	struct governor governor;
	uint64_t now;
};

/* Calls at a steady rate, reported every 10 ms. */
static void run(struct world *world, uint64_t rate, bool on_link, uint64_t time)
{
	for (uint64_t end = world->now + time; world->now < end;)
		governor_count(&world->governor, rate / 100, on_link, world->now += 10 * MILLISECOND);
}

static enum reason admit(const struct world *world, struct traffic traffic, uint64_t round_trip)
{
	return governor_admit(&world->governor, traffic, round_trip, SECOND, world->now);
}

static void dense_small_calls_move_and_stay(void **state)
{
	(void)state;
	struct world world = { 0 };

	run(&world, 40000, false, 50 * MILLISECOND);
	assert_int_equal(admit(&world, small, NEAR), REASON_NONE);
	run(&world, 100000, true, 60 * SECOND);
	assert_int_equal(governor_review(&world.governor, small), REASON_NONE);
}

static void bulk_and_long_paths_stay_however_dense(void **state)
{
	(void)state;
	struct world world = { 0 };

	run(&world, 100000, false, SECOND);
	assert_int_equal(admit(&world, (struct traffic){ 100, 100 << 16 }, NEAR), REASON_BULK);
	assert_int_equal(admit(&world, small, MILLISECOND), REASON_FAR);
}

static void sparse_traffic_is_watched_and_then_stays(void **state)
{
	(void)state;
	struct world world = { 0 };

	run(&world, 2000, false, 10 * SECOND);
	assert_int_equal(governor_admit(&world.governor, small, NEAR, MILLISECOND, world.now), REASON_UPGRADING);
	assert_int_equal(admit(&world, small, NEAR), REASON_SPARSE);
}

static void sparse_calls_that_come_in_bursts_stay(void **state)
{
	(void)state;
	struct world world = { .now = SECOND };

	governor_count(&world.governor, 0, false, world.now);
	for (int i = 0; i < 100; i++, world.now += 25 * MILLISECOND) {
		governor_count(&world.governor, 100, false, world.now + MILLISECOND);
		assert_int_equal(admit(&world, small, NEAR), REASON_SPARSE);
	}
}

static void a_burst_is_forgotten(void **state)
{
	(void)state;
	struct world world = { 0 };

	run(&world, 100000, false, 100 * MILLISECOND);
	run(&world, 1000, false, 2 * SECOND);
	assert_int_equal(admit(&world, small, NEAR), REASON_SPARSE);
}

static void a_link_that_slowed_the_calls_is_not_tried_again_at_their_old_rate(void **state)
{
	(void)state;
	struct world world = { 0 };

	run(&world, 12000, false, SECOND);
	assert_int_equal(admit(&world, small, NEAR), REASON_NONE);
	run(&world, 5000, true, SECOND);
	assert_int_equal(governor_review(&world.governor, small), REASON_SPARSE);
	run(&world, 12000, false, 10 * SECOND);
	assert_int_equal(admit(&world, small, NEAR), REASON_SPARSE);
	run(&world, 20000, false, SECOND);
	assert_int_equal(admit(&world, small, NEAR), REASON_NONE);
}

static void a_pause_is_no_reason_to_leave(void **state)
{
	(void)state;
	struct world world = { 0 };

	for (int round = 0; round < 10; round++) {
		run(&world, 100000, true, SECOND);
		run(&world, 100, true, 5 * SECOND);
		assert_int_equal(governor_review(&world.governor, small), REASON_NONE);
		run(&world, 100000, true, SECOND + round * 20 * MILLISECOND);
		world.now += 5 * SECOND;
		run(&world, 100000, true, 10 * MILLISECOND);
		assert_int_equal(governor_review(&world.governor, small), REASON_NONE);
	}
}

static void sizes_between_the_thresholds_neither_move_nor_leave(void **state)
{
	(void)state;
	struct traffic middling = { 1000, 6000000 }, bulk = { 1000, 64000000 };
	struct world world = { 0 };

	run(&world, 100000, true, SECOND);
	assert_int_equal(admit(&world, middling, NEAR), REASON_BULK);
	assert_int_equal(governor_review(&world.governor, middling), REASON_NONE);
	assert_int_equal(governor_review(&world.governor, bulk), REASON_BULK);
}

/* Returns how often a stream changes its path in a minute. */
static int moves_at(uint64_t rate)
{
	struct world world = { 0 };
	bool on_link = false;
	int moves = 0;

	while (world.now < 60 * SECOND) {
		run(&world, rate, on_link, 50 * MILLISECOND);

		enum reason verdict = on_link ? governor_review(&world.governor, small) : admit(&world, small, NEAR);

		moves += on_link != !verdict;
		on_link = !verdict;
	}
	return moves;
}

static void no_steady_rate_flaps(void **state)
{
	(void)state;
	for (uint64_t rate = 500; rate <= 40000; rate += 100)
		if (moves_at(rate) > 2)
			fail_msg("%d moves at %d calls a second", moves_at(rate), (int)rate);
}

/* 50,000 writes a second at this cost each, reported every 10 ms. Returns the first verdict. */
static enum reason charge(struct world *world, uint64_t cost, uint64_t time)
{
	enum reason verdict = REASON_NONE;

	for (uint64_t end = world->now + time; world->now < end && !verdict;) {
		run(world, 100000, true, 10 * MILLISECOND);
		verdict = governor_charge(&world->governor, (struct write_cost){ 500, 500 * cost }, world->now);
	}
	return verdict;
}

static void a_link_must_save_the_sends_or_the_switches(void **state)
{
	(void)state;
	assert_int_equal(charge(&(struct world){ 0 }, COST_SEND, 60 * SECOND), REASON_NONE);
	assert_int_equal(charge(&(struct world){ 0 }, COST_SEND / 12 + COST_SLEEP, 60 * SECOND), REASON_NONE);
	assert_int_equal(charge(&(struct world){ 0 }, COST_SEND / 4 + 2 * COST_TURN, 60 * SECOND), REASON_NONE);
	assert_int_equal(charge(&(struct world){ 0 }, COST_SEND + COST_TURN, SECOND), REASON_UNBATCHED);
	assert_int_equal(charge(&(struct world){ 0 }, COST_SEND / 2 + COST_SLEEP, SECOND), REASON_UNBATCHED);
}

/* After 10,000 calls a second on the kernel: for how many milliseconds, of 1,000, a stream stays on its link. */
static int stay(uint64_t rate, uint64_t cost, unsigned streams, int report_every)
{
	struct comparison comparison = comparison_begin(500, SECOND);
	int time = 0;

	for (; time < 1000; time += report_every) {
		uint64_t writes = rate * report_every / 2000;

		if (comparison_is_lost(&comparison, 600 + rate * time / 1000,
				       (struct write_cost){ writes, writes * cost }, streams,
				       SECOND + (10 + time) * MILLISECOND))
			break;
	}
	return time;
}

static void few_streams_that_are_dear_and_no_faster_leave_soon(void **state)
{
	(void)state;
	assert_int_equal(stay(5000, COST_SEND + COST_SLEEP, 1, 100), 100);
	assert_int_equal(stay(10000, COST_SEND + COST_SLEEP, 4, 10), 50);
	assert_int_equal(stay(15000, COST_SEND + COST_SLEEP, 1, 100), 1000);
	assert_int_equal(stay(5000, COST_SEND, 1, 100), 1000);
	assert_int_equal(stay(5000, COST_SEND + COST_SLEEP, 32, 100), 1000);
	assert_int_equal(stay(100, COST_SEND + COST_SLEEP, 1, 100), 1000);
	assert_int_equal(stay(5000, COST_SEND + COST_SLEEP, 1, 500), 1000);
}

static void a_short_loss_is_no_reason_to_leave(void **state)
{
	(void)state;
	struct world world = { 0 };

	for (int round = 0; round < 20; round++) {
		world.now += round * SECOND;
		assert_int_equal(charge(&world, COST_SEND + COST_SLEEP, 200 * MILLISECOND), REASON_NONE);
		assert_int_equal(charge(&world, COST_SEND, SECOND + round * 10 * MILLISECOND), REASON_NONE);
	}
}

/* Returns how many whole seconds that lasts. */
static int ban(struct world *world)
{
	int seconds = 0;

	governor_ban(&world->governor, world->now);
	governor_ban(&world->governor, world->now + MILLISECOND); /* for a second stream */
	for (; admit(world, small, NEAR) == REASON_UNBATCHED; seconds++)
		run(world, 100000, false, SECOND);
	assert_int_equal(admit(world, small, NEAR), REASON_NONE);
	return seconds;
}

static void a_link_that_lost_is_tried_ever_more_seldom(void **state)
{
	(void)state;
	static const int seconds[] = { 8, 16, 32, 64, 128, 256, 512, 512 };
	struct world world = { 0 };

	for (size_t i = 0; i < ARRAY_LENGTH(seconds); i++) {
		assert_int_equal(charge(&world, COST_SEND + COST_SLEEP, SECOND), REASON_UNBATCHED);
		assert_int_equal(ban(&world), seconds[i]);
	}
	assert_int_equal(charge(&world, COST_SEND, 600 * SECOND), REASON_NONE);
	assert_int_equal(ban(&world), 8);
}

#define GB UINT64_C(1000000000)
#define SEALING (2 * GB)

enum { KiB = 1 << 10, MiB = 1 << 20 };

static const struct sample unwatched;

static struct traffic bulk_at(uint64_t rate, uint64_t time)
{
	uint64_t bytes = rate / 1000 * (time / MILLISECOND);

	return (struct traffic){ bytes >> 17, bytes };
}

static enum reason admit_to_nic(struct world *world, struct pace *pace, uint64_t sealing, uint64_t kernel_rate)
{
	*pace = (struct pace){ .ceiling = governor_ceiling(sealing, 2 * MiB, NEAR) };
	return governor_admit_to_nic(&world->governor, pace, bulk_at(kernel_rate, SECOND),
				     (struct sample){ kernel_rate, SECOND }, world->now);
}

/* Bulk at a steady rate, reported every 100 ms, until there is a verdict. */
static enum reason run_on_nic(struct world *world, struct pace *pace, uint64_t rate, uint64_t time)
{
	enum reason verdict = REASON_NONE;

	for (uint64_t end = world->now + time; world->now < end && !verdict;)
		verdict = governor_review_on_nic(&world->governor, pace, bulk_at(rate, 100 * MILLISECOND),
						 world->now += 100 * MILLISECOND);
	return verdict;
}

static void a_nic_takes_small_calls_at_once_and_watches_bulk(void **state)
{
	(void)state;
	struct governor governor = { 0 };
	struct pace pace = { .ceiling = SEALING };

	assert_int_equal(governor_admit_to_nic(&governor, &pace, small, unwatched, 0), REASON_NONE);
	assert_int_equal(governor_admit_to_nic(&governor, &pace, bulk_at(GB, SECOND), unwatched, 0), REASON_UPGRADING);
}

static void bulk_stays_where_sealing_or_the_window_would_slow_it(void **state)
{
	(void)state;
	struct world world = { 0 };
	struct pace pace;

	assert_int_equal(admit_to_nic(&world, &pace, SEALING, 3 * GB), REASON_BULK);
	assert_int_equal(admit_to_nic(&world, &pace, SEALING, GB), REASON_NONE);
	assert_int_equal(admit_to_nic(&world, &pace, UINT64_MAX, 3 * GB), REASON_NONE);
	pace = (struct pace){ .ceiling = governor_ceiling(UINT64_MAX, 256 * KiB, MILLISECOND) };
	assert_int_equal(
		governor_admit_to_nic(&world.governor, &pace, bulk_at(GB, SECOND), (struct sample){ GB, SECOND }, 0),
		REASON_BULK);
}

static void bulk_leaves_a_nic_that_proves_slower(void **state)
{
	(void)state;
	struct world world = { 0 };
	struct pace pace;

	assert_int_equal(admit_to_nic(&world, &pace, UINT64_MAX, 3 * GB), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, 3 * GB, 60 * SECOND), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, GB, 400 * MILLISECOND), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, 9 * GB, SECOND), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, 2 * GB, SECOND), REASON_BULK);
	assert_int_equal(admit_to_nic(&world, &pace, UINT64_MAX, 3 * GB), REASON_BULK);
	assert_int_equal(governor_admit_to_nic(&world.governor, &pace, small, unwatched, world.now), REASON_NONE);
	world.now += 8 * SECOND;
	assert_int_equal(admit_to_nic(&world, &pace, UINT64_MAX, 3 * GB), REASON_NONE);
}

static void a_stream_that_turns_to_bulk_is_measured_on_the_kernel(void **state)
{
	(void)state;
	struct world world = { 0 };
	struct pace pace = { .ceiling = SEALING };

	assert_int_equal(governor_admit_to_nic(&world.governor, &pace, small, unwatched, 0), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, MiB, 60 * SECOND), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, SEALING / 100, SECOND), REASON_BULK);
	assert_int_equal(admit_to_nic(&world, &pace, SEALING, GB), REASON_NONE);
	assert_int_equal(run_on_nic(&world, &pace, SEALING / 4 * 3, 60 * SECOND), REASON_NONE);
}

static void assert_sizes(struct sizes sizes, uint32_t window, uint32_t ring)
{
	assert_int_equal(sizes.window, window);
	assert_int_equal(sizes.ring, ring);
}

static void the_window_grows_with_the_path(void **state)
{
	(void)state;
	const struct sizes largest = { 4 * MiB, 8 * MiB };

	assert_sizes(sizes_for_bundled(NEAR, 256 * KiB, 4 * MiB), 256 * KiB, 512 * KiB);
	assert_sizes(sizes_for_bundled(250 * MICROSECOND, 256 * KiB, 4 * MiB), MiB, 2 * MiB);
	assert_sizes(sizes_for_bundled(SECOND, 256 * KiB, 4 * MiB), 4 * MiB, 8 * MiB);
	assert_sizes(sizes_for_nic(5 * MICROSECOND, 256 * KiB, largest), 256 * KiB, MiB);
	assert_sizes(sizes_for_nic(NEAR, 256 * KiB, largest), 2 * MiB, 8 * MiB);
	assert_sizes(sizes_for_nic(SECOND, 256 * KiB, largest), 4 * MiB, 8 * MiB);
	assert_sizes(sizes_for_nic(SECOND, 4 * KiB, (struct sizes){ 4 * KiB, 8 * MiB }), 4 * KiB, 256 * KiB);
	assert_sizes(sizes_for_nic(SECOND, 256 * KiB, (struct sizes){ 1, 1 }), 256 * KiB, 256 * KiB);
}

static void rings_leave_locked_memory_for_later_peers(void **state)
{
	(void)state;
	const uint64_t limit = UINT64_C(8) * MiB;
	unsigned peers = 0;

	assert_int_equal(sizes_largest_ring(UINT64_MAX, GB), 8 * MiB);
	assert_int_equal(sizes_largest_ring(limit, 0), 512 * KiB);
	assert_int_equal(sizes_largest_ring(0, GB), 256 * KiB);
	for (uint64_t used = 0; used < limit; peers++)
		used += UINT64_C(2) * sizes_largest_ring(limit, used);
	assert_int_equal(peers, 12);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(dense_small_calls_move_and_stay),
		cmocka_unit_test(bulk_and_long_paths_stay_however_dense),
		cmocka_unit_test(sparse_traffic_is_watched_and_then_stays),
		cmocka_unit_test(sparse_calls_that_come_in_bursts_stay),
		cmocka_unit_test(a_burst_is_forgotten),
		cmocka_unit_test(a_link_that_slowed_the_calls_is_not_tried_again_at_their_old_rate),
		cmocka_unit_test(a_pause_is_no_reason_to_leave),
		cmocka_unit_test(sizes_between_the_thresholds_neither_move_nor_leave),
		cmocka_unit_test(no_steady_rate_flaps),
		cmocka_unit_test(a_link_must_save_the_sends_or_the_switches),
		cmocka_unit_test(few_streams_that_are_dear_and_no_faster_leave_soon),
		cmocka_unit_test(a_short_loss_is_no_reason_to_leave),
		cmocka_unit_test(a_link_that_lost_is_tried_ever_more_seldom),
		cmocka_unit_test(a_nic_takes_small_calls_at_once_and_watches_bulk),
		cmocka_unit_test(bulk_stays_where_sealing_or_the_window_would_slow_it),
		cmocka_unit_test(bulk_leaves_a_nic_that_proves_slower),
		cmocka_unit_test(a_stream_that_turns_to_bulk_is_measured_on_the_kernel),
		cmocka_unit_test(the_window_grows_with_the_path),
		cmocka_unit_test(rings_leave_locked_memory_for_later_peers),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
