/* The trunk's promises, in the model: first one by one, and then in random runs. LONG=1 makes many more of those. */
#include <inttypes.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>

#include "rstream/link/budget.h"
#include "rstream/protocol/frame.h"
#include "tests/rig/rig.h"
#include "tests/trunk/model.h"
#include "tests/trunk/wire.h"

#include <cmocka.h>

enum { CARRIER_WINDOW = 256 << 10, BULK_STREAMS = 4 };

static struct party *const near = &model_parties[VICTIMS], *const far = &model_parties[VICTIMS + 1];
static struct end *const bystander = &model_parties[BYSTANDERS].ends[0];
static char whereabouts[80];

/* The last stream has the smallest window. */
static int open_streams(void **state)
{
	(void)state;
	model_begin();
	for (unsigned i = 0; i < MODEL_STREAMS; i++)
		model_offer(&near->ends[i], i + 1 < MODEL_STREAMS ? LINK_WINDOW : LINK_SMALLEST_WINDOW);
	model_offer(bystander, LINK_WINDOW);
	model_rest();
	return wire_count_carriers() != PARTIES;
}

static int finish(void **state)
{
	(void)state;
	model_finish();
	return 0;
}

static void fill_bulk_streams(void)
{
	for (unsigned i = 0; i < BULK_STREAMS; i++)
		while (model_write(&near->ends[i], SIZE_MAX))
			continue;
}

static void assert_all_down(const struct party *party, enum reason why)
{
	for (unsigned i = 0; i < MODEL_STREAMS; i++) {
		assert_int_equal(party->ends[i].woken.state, LINK_DOWN);
		assert_int_equal(party->ends[i].woken.failure, why);
	}
}

static void unread_streams_delay_no_other(void **state)
{
	(void)state;
	fill_bulk_streams();
	for (unsigned i = 0; i < 100; i++) {
		assert_int_equal(model_write(&near->ends[BULK_STREAMS], 30000), 30000);
		model_settle();
		assert_int_equal(model_read(&far->ends[BULK_STREAMS], SIZE_MAX), 30000);
		model_settle();
	}
	assert_int_equal(link_unread(far->ends[0].link), LINK_WINDOW);
}

/* The bulk streams never run dry meanwhile. */
static size_t bulk_bytes_ahead_of(struct end *end, size_t length)
{
	size_t bulk = 0;

	fill_bulk_streams();
	assert_int_equal(model_write(end, length), length);
	trunk_send_all();
	while (length && bulk < 4UL * CARRIER_WINDOW) {
		assert_true(wire_step(&far->anchor) | wire_step(&near->anchor));
		for (unsigned i = 0; i < BULK_STREAMS; i++)
			bulk += model_read(&far->ends[i], SIZE_MAX);
		length -= model_read(end->other, SIZE_MAX);
		fill_bulk_streams();
	}
	return bulk;
}

static void a_small_message_passes_the_backlog(void **state)
{
	(void)state;
	assert_in_range(bulk_bytes_ahead_of(&near->ends[BULK_STREAMS], 100), 1, CARRIER_WINDOW / 4 * 3);
}

static void a_long_message_takes_turns_with_bulk(void **state)
{
	(void)state;
	assert_in_range(bulk_bytes_ahead_of(&near->ends[BULK_STREAMS], 2UL * FRAME_LONGEST), 1, 2 * CARRIER_WINDOW);
}

static void an_idle_trunk_keeps_no_timer_though_bytes_are_unread(void **state)
{
	(void)state;
	uint64_t rings = budget_used;

	model_write(&near->ends[0], 5000);
	model_rest();
	assert_int_equal(model_read(&far->ends[0], SIZE_MAX), 5000);
	model_rest();
	assert_int_equal(budget_used, rings);
}

static void a_cut_fails_every_stream_at_both_ends(void **state)
{
	(void)state;
	fill_bulk_streams();
	model_cut(far, false);
	model_settle();
	assert_all_down(near, REASON_LINK_FAILED);
	assert_all_down(far, REASON_LINK_FAILED);
}

static void silence_is_noticed_when_only_credit_is_lost(void **state)
{
	(void)state;
	fill_bulk_streams();
	while (wire_step(&far->anchor))
		continue;
	model_cut(far, true);
	model_rest();
	assert_all_down(near, REASON_LINK_FAILED);
	assert_all_down(far, REASON_LINK_FAILED);
}

static void send_forged(struct trunk_frame frame)
{
	model_write(&near->ends[0], FRAME_LONGEST);
	model_write(bystander, 1000);
	trunk_send_all();
	assert_true(model_forge(far, 0, &frame, sizeof frame));
	model_settle();
	assert_int_equal(model_read(bystander->other, SIZE_MAX), 1000);
}

static void assert_refused(struct trunk_frame frame)
{
	send_forged(frame);
	assert_all_down(far, REASON_PEER_BROKEN);
	assert_all_down(near, REASON_LINK_FAILED);
	for (unsigned i = 0; i < MODEL_STREAMS; i++)
		assert_int_equal(far->ends[i].link->received, 0);
}

static void a_frame_that_is_too_long_ends_the_trunk(void **state)
{
	(void)state;
	assert_refused((struct trunk_frame){ trunk_frame_tag(far->ends[0].handle), .length = FRAME_LONGEST + 1 });
}

static void a_frame_beyond_the_window_ends_the_trunk(void **state)
{
	(void)state;
	assert_refused((struct trunk_frame){ trunk_frame_tag(far->ends[MODEL_STREAMS - 1].handle),
					     .length = LINK_SMALLEST_WINDOW + 1 });
}

static void credit_for_unwritten_bytes_ends_the_trunk(void **state)
{
	(void)state;
	assert_refused((struct trunk_frame){ trunk_frame_tag(far->ends[0].handle), FRAME_LONGEST, .consumed = 1 });
}

static void the_tag_of_another_peers_stream_reaches_nothing(void **state)
{
	(void)state;
	send_forged((struct trunk_frame){ trunk_frame_tag(bystander->other->handle), .length = FRAME_LONGEST });
	assert_int_equal(bystander->other->link->received, 1000);
	assert_int_equal(far->ends[0].link->received, 0);
}

/* The owner of the carrier is not told, as when the thread that would tell it has been preempted. */
static void a_dead_peers_frames_reach_their_streams_first(void **state)
{
	(void)state;
	model_write(&near->ends[0], 100);
	trunk_send_all();
	assert_int_equal(link_unread(far->ends[0].link), 0);
	model_lose_peer(far);
	assert_int_equal(link_unread(far->ends[0].link), 100);
}

static void the_first_stream_sizes_the_queues_at_each_end(void **state)
{
	static const struct queue_limits offerers = { 8, 16, 0 }, takers = { 32, 8, 64 }, later = { 9, 9, 9 };

	(void)state;
	model_begin();
	near->ends[0].limits = &offerers;
	far->ends[0].limits = &takers;
	near->ends[1].limits = far->ends[1].limits = &later;
	model_offer(&near->ends[0], LINK_WINDOW);
	model_offer(&near->ends[1], LINK_WINDOW);
	model_rest();
	assert_int_equal(far->ends[1].woken.state, LINK_UP);
	assert_int_equal(wire_count_carriers(), 2);
	assert_ptr_equal(wire_limits(&near->anchor), &offerers);
	assert_ptr_equal(wire_limits(&far->anchor), &takers);
}

static void a_trunk_outlives_a_first_stream_that_leaves_early(void **state)
{
	(void)state;
	model_begin();
	model_offer(&near->ends[0], LINK_WINDOW);
	model_offer(&near->ends[1], LINK_WINDOW);
	model_hear(far);
	wire_step(&far->anchor);
	model_close(&far->ends[0]);
	wire_run_jobs();
	model_settle();
	assert_int_equal(model_write(&near->ends[1], 10), 10);
}

static void a_trunk_that_the_peer_has_dropped_is_offered_only_once(void **state)
{
	(void)state;
	model_begin();
	model_offer(&near->ends[0], LINK_WINDOW);
	model_hear(far);
	while (wire_step(&far->anchor))
		continue;
	model_cut(far, true);
	model_close(&near->ends[0]);
	for (unsigned i = 0; i < 2; i++) {
		model_settle();
		model_offer(&far->ends[1], LINK_WINDOW);
	}
	model_settle();
	assert_int_equal(model_write(&far->ends[1], 10), 10);
}

static void play(uint64_t seed, unsigned steps, unsigned cut_at, bool lies)
{
	snprintf(whereabouts, sizeof whereabouts, "seed %" PRIu64 ", cut at %u of %u", seed, cut_at, steps);
	if (seed % 2)
		open_streams(NULL);
	else
		model_begin();
	for (uint64_t step = 0, dice = seed; step < steps; step++) {
		uint64_t bytes[] = { random_next(&dice), random_next(&dice), random_next(&dice) };

		if (step == cut_at / 4)
			model_cut(cut_at & 1 ? near : far, cut_at & 2);
		model_step(&(struct fuzz_input){ (uint8_t *)bytes, sizeof bytes }, lies);
	}
	model_finish();
}

static unsigned amount(unsigned usual)
{
	return getenv("LONG") ? 50 * usual : usual;
}

static void random_runs_keep_every_promise(void **state)
{
	(void)state;
	for (unsigned seed = 0; seed < amount(300); seed++)
		play(seed, 20 << seed / 2 % 7, UINT32_MAX, seed % 3 == 0);
}

/* At either end, loud and silent. */
static void a_cut_at_any_step_loses_nothing(void **state)
{
	enum { STEPS = 80 };

	(void)state;
	for (unsigned seed = 0; seed < amount(2); seed++)
		for (unsigned cut_at = 0; cut_at < 4 * STEPS; cut_at++)
			play(seed, STEPS, cut_at, false);
}

static void on_abort(int number)
{
	(void)number;
	puts(whereabouts); /* NOLINT(bugprone-signal-handler): abort is called between lines */
	fflush(stdout); /* NOLINT(bugprone-signal-handler) */
}

#define WITH_STREAMS(test) cmocka_unit_test_setup_teardown(test, open_streams, finish)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_STREAMS(unread_streams_delay_no_other),
		WITH_STREAMS(a_small_message_passes_the_backlog),
		WITH_STREAMS(a_long_message_takes_turns_with_bulk),
		WITH_STREAMS(an_idle_trunk_keeps_no_timer_though_bytes_are_unread),
		WITH_STREAMS(a_cut_fails_every_stream_at_both_ends),
		WITH_STREAMS(a_dead_peers_frames_reach_their_streams_first),
		WITH_STREAMS(silence_is_noticed_when_only_credit_is_lost),
		WITH_STREAMS(a_frame_that_is_too_long_ends_the_trunk),
		WITH_STREAMS(a_frame_beyond_the_window_ends_the_trunk),
		WITH_STREAMS(credit_for_unwritten_bytes_ends_the_trunk),
		WITH_STREAMS(the_tag_of_another_peers_stream_reaches_nothing),
		cmocka_unit_test_teardown(the_first_stream_sizes_the_queues_at_each_end, finish),
		cmocka_unit_test_teardown(a_trunk_outlives_a_first_stream_that_leaves_early, finish),
		cmocka_unit_test_teardown(a_trunk_that_the_peer_has_dropped_is_offered_only_once, finish),
		cmocka_unit_test(random_runs_keep_every_promise),
		cmocka_unit_test(a_cut_at_any_step_loses_nothing),
	};

	signal(SIGABRT, on_abort);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
