/* The trunk's promises, in the model: first one by one, and then in random runs. LONG=1 makes many more of those. */
#include "rstream/base/clock.h"
#include "rstream/link/budget.h"
#include "rstream/link/trunk/parts.h"
#include "rstream/protocol/frame.h"
#include "tests/lib/lib.h"
#include "tests/lib/unit.h"
#include "tests/model/trunk/model.h"
#include "tests/model/trunk/wire.h"

enum { CARRIER_WINDOW = 256 << 10, BULK_STREAMS = 4 };

static struct party *const near = &model_parties[VICTIMS], *const far = &model_parties[VICTIMS + 1];
static struct end *const bystander = &model_parties[BYSTANDERS].ends[0];
static char whereabouts[80];

/* The last stream has the smallest window. */
static int open_streams(void **state)
{
	model_begin((uintptr_t)*state);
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

#define ON(kind, name) cmocka_unit_test_prestate_setup_teardown(name, open_streams, finish, (void *)(kind))
#define PLAIN_TEST(name) TEST_AS(name, ON(0, name), ON(MODEL_DURABLE, name))
#define ROOMY_TEST(name) TEST_AS(name, ON(MODEL_ROOMY, name), ON(MODEL_ROOMY | MODEL_DURABLE, name))
#define TEST_ON(kind, name) TEST_AS(name, ON(kind, name))
#define SEALED_TEST(name) TEST_ON(MODEL_DURABLE | MODEL_SEALED, name)

PLAIN_TEST(unread_streams_delay_no_other)
{
	for (unsigned i = 0; i < 20; i++) {
		fill_bulk_streams();
		model_settle();
	}
	for (unsigned i = 0; i < 100; i++) {
		assert_int_equal(model_write(&near->ends[BULK_STREAMS], 30000), 30000);
		model_settle();
		assert_int_equal(model_read(&far->ends[BULK_STREAMS], SIZE_MAX), 30000);
		model_settle();
	}
	assert_int_equal(link_unread(far->ends[0].link), LINK_WINDOW);
}

static void assert_copied(const struct end *writer, bool copied)
{
	const struct link *in = writer->other->link;
	uintptr_t next = (uintptr_t)link_rx_span(in, in->consumed, &(size_t){ 1 });

	assert_int_equal(!stream_link_of(writer->link)->tx_scattered, copied);
	assert_int_equal(next - (uintptr_t)in->rx_ring < in->rx_size, copied);
}

static void fill_window(struct end *writer)
{
	while (model_write(writer, SIZE_MAX))
		model_settle();
	assert_int_equal(link_unread(writer->other->link), LINK_WINDOW);
}

ROOMY_TEST(plain_bulk_stays_in_the_rings)
{
	for (unsigned i = 0; i < 20; i++) {
		fill_window(&near->ends[0]);
		assert_copied(&near->ends[0], false);
		model_read(&far->ends[0], SIZE_MAX);
		model_settle();
	}
}

/* Small messages are copied themselves, so no other stream takes over the rings. */
ROOMY_TEST(unread_bulk_leaves_the_rings_to_others)
{
	fill_window(&near->ends[0]);
	for (unsigned i = 0; i < 1000; i++) {
		assert_int_equal(model_write(&near->ends[1], 4000), 4000);
		model_settle();
		assert_int_equal(model_read(&far->ends[1], SIZE_MAX), 4000);
	}
	assert_copied(&near->ends[0], true);
}

ROOMY_TEST(the_rings_pass_to_another_stream_when_theirs_closes)
{
	fill_window(&near->ends[0]);
	model_close(&near->ends[0]);
	model_close(&far->ends[0]);
	model_write(&near->ends[1], 1);
	model_settle();
	model_read(&far->ends[1], 1);
	model_rest();
	fill_window(&near->ends[1]);
	assert_copied(&near->ends[1], false);
}

/* model_finish checks the bytes. */
ROOMY_TEST(a_replay_has_what_was_read_after_it_began)
{
	fill_window(&near->ends[0]);
	model_freeze(&near->ends[0]);
	assert_int_equal(model_read(&far->ends[0], SIZE_MAX), LINK_WINDOW);
	model_rest();
	assert_int_equal(near->ends[0].link->acked, LINK_WINDOW);
}

ROOMY_TEST(bulk_in_the_rings_outlives_a_cut)
{
	fill_window(&near->ends[0]);
	model_cut(near, false);
	model_settle();
	assert_all_down(far, REASON_LINK_FAILED);
	assert_int_equal(model_read(&far->ends[0], SIZE_MAX), LINK_WINDOW);
}

SEALED_TEST(a_small_message_passes_those_that_wait)
{
	fill_bulk_streams();
	assert_true(near->ends[0].link->congested);
	assert_int_equal(model_write(&near->ends[BULK_STREAMS], 100), 100);
	assert_int_equal(model_write(&near->ends[BULK_STREAMS], FRAME_LONGEST), 0);
}

/* The first stream always tries first, and takes all that it can. */
PLAIN_TEST(writers_take_turns_on_a_full_trunk)
{
	for (unsigned round = 0; round < 400; round++) {
		fill_bulk_streams();
		trunk_send_all();
		assert_true(wire_step(&far->anchor) | wire_step(&near->anchor));
		for (unsigned i = 0; i < BULK_STREAMS; i++)
			model_read(&far->ends[i], SIZE_MAX);
	}
	for (unsigned i = 1; i < BULK_STREAMS; i++)
		assert_in_range(near->ends[i].written, near->ends[0].written / 3, near->ends[0].written * 3);
}

PLAIN_TEST(a_refused_writer_is_woken_when_there_is_room)
{
	fill_bulk_streams();
	model_settle();
	for (unsigned i = 0; i < BULK_STREAMS; i++)
		assert_false(near->ends[i].link->congested);
}

SEALED_TEST(writers_do_not_wait_for_a_trunk_that_has_long_been_full)
{
	struct end *late = &near->ends[BULK_STREAMS];

	fill_bulk_streams();
	usleep(210000);
	assert_int_equal(model_write(late, FRAME_LONGEST), 0);
	assert_false(late->link->congested);
	model_settle();
	assert_int_equal(model_write(late, FRAME_LONGEST), FRAME_LONGEST);
}

static void assert_outlived(const struct end *writer, bool whole)
{
	assert_int_equal(writer->other->woken.state, LINK_DOWN);
	assert_int_equal(writer->other->woken.durable, whole);
	if (whole)
		assert_int_equal(writer->other->woken.received, writer->written);
}

SEALED_TEST(all_that_a_killed_writer_wrote_arrives)
{
	fill_bulk_streams();
	assert_int_equal(model_write(&near->ends[BULK_STREAMS], 100), 100);
	assert_int_equal(model_stage(&near->ends[BULK_STREAMS + 1], 10), 10);
	model_kill(near);
	/* Neither of these may cut the draining short. */
	model_write(&far->ends[0], 100);
	model_freeze(&far->ends[1]);
	model_settle();
	for (unsigned i = 0; i < MODEL_STREAMS; i++)
		assert_outlived(&near->ends[i], true);
}

TEST_ON(MODEL_SEALED, a_killed_writer_on_rdma_promises_nothing)
{
	model_write(&near->ends[0], 100);
	model_kill(near);
	model_settle();
	assert_outlived(&near->ends[0], false);
}

SEALED_TEST(a_frozen_link_is_not_durable_and_gives_its_credit)
{
	model_write(&far->ends[0], 100);
	model_settle();
	model_read(&near->ends[0], 60);
	fill_bulk_streams();
	model_freeze(&near->ends[0]);
	model_close(&near->ends[1]);
	model_kill(near);
	model_settle();
	assert_int_equal(far->ends[0].woken.acked, 60);
	assert_outlived(&near->ends[0], false);
	assert_outlived(&near->ends[1], false);
	assert_outlived(&near->ends[2], true);
}

/* Pushes of nothing use up the room that is kept for markers. */
static void freeze_without_room(void)
{
	struct end *pusher = &near->ends[BULK_STREAMS];

	fill_bulk_streams();
	lock(&pusher->lock);
	for (unsigned i = 0; i < CARRIER_WINDOW / sizeof(struct trunk_frame); i++)
		pusher->link->ops->publish(pusher->link, 0);
	unlock(&pusher->lock);
	model_freeze(&near->ends[0]);
	wire_run_jobs();
	for (unsigned i = 0; i < MODEL_STREAMS; i++)
		assert_true(near->ends[i].woken.tx_frozen);
}

SEALED_TEST(a_marker_without_room_forbids_a_clean_end)
{
	freeze_without_room();
	model_kill(near);
	model_settle();
	assert_outlived(&near->ends[0], false);
}

SEALED_TEST(a_marker_without_room_does_not_stop_the_reading)
{
	freeze_without_room();
	assert_int_equal(model_write(&far->ends[1], 100), 100);
	model_kill(far);
	model_settle();
	assert_outlived(&far->ends[1], true);
}

SEALED_TEST(a_fin_that_never_comes_is_not_awaited_for_ever)
{
	model_cut(near, true);
	model_kill(near);
	model_rest();
	assert_outlived(&near->ends[0], false);
}

static void pass_ticks(unsigned count, uint64_t silence)
{
	for (near->silence = silence; count; count--) {
		model_write(&near->ends[0], 1);
		model_settle();
		wire_fire_timers();
	}
	near->silence = 0;
	model_settle();
}

SEALED_TEST(a_channel_that_stays_unanswered_ends_the_trunk)
{
	pass_ticks(20, SECOND);
	pass_ticks(1, 0);
	/* After an idle time, the last acknowledgement is old at once. */
	pass_ticks(4, 60 * SECOND);
	pass_ticks(1, 0);
	assert_int_equal(near->ends[0].woken.state, LINK_UP);
	near->harmed = far->harmed = true;
	pass_ticks(10, 2 * SECOND);
	assert_all_down(near, REASON_LINK_FAILED);
}

SEALED_TEST(only_the_end_that_is_offered_a_trunk_listens)
{
	assert_true(wire_listens(&far->anchor));
	assert_false(wire_listens(&near->anchor));
}

TEST(only_a_plain_trunk_shows_its_bytes_and_its_token)
{
	for (unsigned kind = MODEL_DURABLE; kind < MODEL_KINDS; kind += MODEL_SEALED) {
		model_begin(kind);
		model_offer(&near->ends[0], LINK_WINDOW);

		struct fabric_invitation invitation = far->inbox[0].invitation;

		model_settle();
		assert_int_equal(model_write(&near->ends[0], 100), 100);
		assert_int_equal(wire_shows(pattern_at(near->ends[0].salt), 16), !(kind & MODEL_SEALED));
		assert_int_equal(wire_shows(invitation.token, sizeof invitation.token), !(kind & MODEL_SEALED));
		model_finish();
	}
}

enum { SHORT = 20, SHORT_RECORD = SHORT + sizeof(struct trunk_frame) + RECORD_OVERHEAD };

static void send_one_of_two_records(void)
{
	model_write(&near->ends[0], SHORT);
	model_settle();
	model_write(&near->ends[0], SHORT);
}

static void assert_second_record_refused(void)
{
	near->harmed = far->harmed = true;
	model_rest();
	assert_int_equal(far->ends[0].woken.state, LINK_DOWN);
	assert_false(far->ends[0].woken.durable);
	assert_int_equal(far->ends[0].woken.received, SHORT);
	assert_all_down(near, REASON_LINK_FAILED);
}

SEALED_TEST(a_replayed_record_ends_the_trunk)
{
	send_one_of_two_records();
	assert_true(wire_replay(&far->anchor, SHORT_RECORD));
	assert_second_record_refused();
}

TEST_AS(damage_anywhere_in_a_record_ends_the_trunk,
	cmocka_unit_test_prestate(damage_anywhere_in_a_record_ends_the_trunk, (void *)MODEL_SEALED))
{
	for (size_t at = 0; at + 8 <= SHORT_RECORD; at += 4) {
		open_streams(state);
		send_one_of_two_records();
		assert_true(model_forge(far, at, "damaged!", 8));
		assert_second_record_refused();
		model_finish();
	}
}

SEALED_TEST(a_forged_length_is_not_awaited_for_ever)
{
	send_one_of_two_records();
	assert_true(model_forge(far, 0, (uint16_t[]){ 1000, UINT16_MAX - 1000 }, RECORD_HEAD));
	assert_second_record_refused();
}

PLAIN_TEST(an_idle_trunk_keeps_no_timer_though_bytes_are_unread)
{
	uint64_t rings = budget_used;

	model_write(&near->ends[0], 5000);
	model_rest();
	assert_int_equal(model_read(&far->ends[0], SIZE_MAX), 5000);
	model_rest();
	assert_int_equal(budget_used, rings);
}

PLAIN_TEST(a_cut_fails_every_stream_at_both_ends)
{
	fill_bulk_streams();
	model_cut(far, false);
	model_settle();
	assert_all_down(near, REASON_LINK_FAILED);
	assert_all_down(far, REASON_LINK_FAILED);
}

PLAIN_TEST(silence_is_noticed_when_only_credit_is_lost)
{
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

PLAIN_TEST(a_frame_that_is_too_long_ends_the_trunk)
{
	assert_refused((struct trunk_frame){ trunk_frame_tag(far->ends[0].handle), .length = FRAME_LONGEST + 1 });
}

PLAIN_TEST(a_frame_beyond_the_window_ends_the_trunk)
{
	assert_refused((struct trunk_frame){ trunk_frame_tag(far->ends[MODEL_STREAMS - 1].handle),
					     .length = LINK_SMALLEST_WINDOW + 1 });
}

PLAIN_TEST(credit_for_unwritten_bytes_ends_the_trunk)
{
	assert_refused((struct trunk_frame){ trunk_frame_tag(far->ends[0].handle), FRAME_LONGEST, .consumed = 1 });
}

PLAIN_TEST(the_tag_of_another_peers_stream_reaches_nothing)
{
	send_forged((struct trunk_frame){ trunk_frame_tag(bystander->other->handle), .length = FRAME_LONGEST });
	assert_int_equal(bystander->other->link->received, 1000);
	assert_int_equal(far->ends[0].link->received, 0);
}

/* The owner of the carrier is not told, as when the thread that would tell it has been preempted. */
PLAIN_TEST(a_dead_peers_frames_reach_their_streams_first)
{
	model_write(&near->ends[0], 100);
	trunk_send_all();
	assert_int_equal(link_unread(far->ends[0].link), 0);
	model_lose_peer(far);
	assert_int_equal(link_unread(far->ends[0].link), 100);
}

TEST_WITH(the_first_stream_sizes_the_queues_at_each_end, NULL, finish)
{
	static const struct queue_limits offerers = { 8, 16, 0 }, takers = { 32, 8, 64 }, later = { 9, 9, 9 };

	model_begin(MODEL_DURABLE | MODEL_SEALED);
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

TEST_WITH(a_trunk_outlives_a_first_stream_that_leaves_early, NULL, finish)
{
	model_begin(MODEL_DURABLE | MODEL_SEALED);
	model_offer(&near->ends[0], LINK_WINDOW);
	model_offer(&near->ends[1], LINK_WINDOW);
	model_hear(far);
	wire_step(&far->anchor);
	model_close(&far->ends[0]);
	wire_run_jobs();
	model_settle();
	assert_int_equal(model_write(&near->ends[1], 10), 10);
}

TEST_WITH(a_trunk_that_the_peer_has_dropped_is_offered_only_once, NULL, finish)
{
	model_begin(MODEL_DURABLE | MODEL_SEALED);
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
		open_streams(&(void *){ (void *)(uintptr_t)(seed / 2 % MODEL_KINDS) });
	else
		model_begin(seed / 2 % MODEL_KINDS);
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

TEST(random_runs_keep_every_promise)
{
	for (unsigned seed = 0; seed < amount(300); seed++)
		play(seed, 20 << seed / 2 % 7, UINT32_MAX, seed % 3 == 0);
}

/* At either end, loud and silent. */
TEST(a_cut_at_any_step_loses_nothing)
{
	enum { STEPS = 40 };

	for (unsigned seed = 0; seed < amount(2 * MODEL_KINDS); seed++)
		for (unsigned cut_at = 0; cut_at < 4 * STEPS; cut_at++)
			play(seed, STEPS, cut_at, false);
}

static void on_abort(int number)
{
	(void)number;
	puts(whereabouts); /* NOLINT(bugprone-signal-handler): abort is called between lines */
	fflush(stdout); /* NOLINT(bugprone-signal-handler) */
}

int main(void)
{
	signal(SIGABRT, on_abort);
	return unit_run("model", NULL, NULL);
}
