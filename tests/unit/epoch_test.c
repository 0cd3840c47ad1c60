/* What lies beyond the model checker: a peer that lies, and the reasons that an epoch gives. */
#include "rstream/protocol/epoch.h"
#include "tests/lib/unit.h"

enum { START = 100, WRITTEN = 50, RECEIVED = 30, CONSUMED = 10, WINDOW = 64 };
enum { UPGRADED = NOTICE_READY | NOTICE_STARTED, REPLAYING = UPGRADED | NOTICE_REPLAYING };

static const struct link_view fresh = { .window = WINDOW, .state = LINK_UP };
static const struct link_view busy = {
	.written = WRITTEN, .received = RECEIVED, .consumed = CONSUMED, .window = WINDOW, .state = LINK_UP
};

static unsigned give(struct epoch *epoch, struct epoch_event event, const struct link_view *link)
{
	return epoch_step(epoch, &event, link);
}

static unsigned hear(struct epoch *epoch, struct notice notice, const struct link_view *link)
{
	return give(epoch, (struct epoch_event){ .kind = EVENT_NOTICE, .notice = &notice }, link);
}

static struct epoch ready_epoch(bool shared_offsets)
{
	struct epoch epoch = epoch_new(shared_offsets);

	give(&epoch, (struct epoch_event){ .kind = EVENT_GREETED }, &fresh);
	give(&epoch, (struct epoch_event){ .kind = EVENT_READ_COUNTED, .count = START }, &fresh);
	return epoch;
}

static struct epoch upgraded_epoch(bool shared_offsets)
{
	struct epoch epoch = ready_epoch(shared_offsets);

	hear(&epoch, (struct notice){ UPGRADED, .start = START }, &fresh);
	give(&epoch, (struct epoch_event){ .kind = EVENT_WRITTEN_COUNTED }, &fresh);
	assert_int_equal(epoch_route(&epoch, &busy, RX), ROUTE_LINK);
	assert_int_equal(epoch_route(&epoch, &busy, TX), ROUTE_LINK);
	return epoch;
}

static void assert_distrusted(const struct epoch *epoch, unsigned due)
{
	assert_true(due & 1U << ACTION_RESET);
	assert_false(due & 1U << ACTION_END);
	assert_int_equal(epoch_final_reason(epoch), REASON_PEER_BROKEN);
	assert_int_equal(epoch_route(epoch, &busy, RX), ROUTE_CAREFUL);
	assert_int_equal(epoch_route(epoch, &busy, TX), ROUTE_CAREFUL);
}

TEST(a_false_notice_resets_the_stream)
{
	static const struct notice lies[] = {
		{ UPGRADED | (NOTICE_ALL + 1), .start = START },
		{ NOTICE_STARTED, .start = START },
		{ UPGRADED, .start = START + 1 },
		{ UPGRADED | NOTICE_STOP, .start = START, .consumed = WRITTEN + 1 },
		{ UPGRADED | NOTICE_REPLAYED, .start = START },
		{ REPLAYING, .start = START, .from = CONSUMED + 1, .to = RECEIVED },
		{ REPLAYING, .start = START, .from = CONSUMED, .to = RECEIVED - 1 },
		{ REPLAYING, .start = START, .from = CONSUMED, .to = CONSUMED + WINDOW + 1 },
	};

	for (size_t i = 0; i < 2 * ARRAY_LENGTH(lies); i++) {
		struct epoch epoch = upgraded_epoch(i % 2);

		assert_distrusted(&epoch, hear(&epoch, lies[i / 2], &busy));
	}
}

TEST(the_widest_true_bounds_hold_and_may_not_change)
{
	struct notice notice = { REPLAYING, .start = START, .from = CONSUMED, .to = CONSUMED + WINDOW };
	struct epoch epoch = upgraded_epoch(false);

	hear(&epoch, notice, &busy);
	assert_false(epoch_is_broken(&epoch));
	notice.to--;
	assert_distrusted(&epoch, hear(&epoch, notice, &busy));
}

TEST(a_writer_may_not_start_before_the_reader_is_ready)
{
	struct epoch epoch = epoch_new(false);

	assert_distrusted(&epoch, hear(&epoch, (struct notice){ .flags = NOTICE_STARTED }, &fresh));
}

TEST(a_writer_that_never_started_has_no_replay)
{
	struct epoch epoch = ready_epoch(false);

	assert_distrusted(&epoch, hear(&epoch, (struct notice){ NOTICE_REPLAYING, .to = 1 }, &fresh));
}

TEST(a_frozen_tail_may_not_pass_what_was_consumed)
{
	struct epoch epoch = upgraded_epoch(true);
	struct epoch_event frozen = { .kind = EVENT_RX_FROZEN, .count = CONSUMED + 1 };
	struct link_view view = busy;

	view.rx_sealed = view.rx_frozen = true;

	unsigned due = give(&epoch, frozen, &view);

	assert_distrusted(&epoch, due);
	assert_false(due & 1U << ACTION_FREEZE_RX);
}

TEST(a_corrupt_link_owes_the_program_a_reset)
{
	struct epoch epoch = upgraded_epoch(true);
	struct link_view corrupt = busy;

	corrupt.state = LINK_CORRUPT;
	assert_distrusted(&epoch, give(&epoch, (struct epoch_event){ .kind = EVENT_LOOK }, &corrupt));
	give(&epoch, (struct epoch_event){ .kind = EVENT_RESET }, &corrupt);
	assert_int_equal(epoch.error, ECONNRESET);
}

/* The reader may have escaped, counting on its notice. The model needs LONG=1 to come this far. */
TEST(a_writer_hears_its_reader_before_even_its_last_replay)
{
	static const struct epoch_event ends[] = {
		{ .kind = EVENT_CLOSE, .flag = true },
		{ .kind = EVENT_EXIT },
		{ .kind = EVENT_ABANDON, .reason = REASON_CLOSED },
	};

	for (size_t i = 0; i < ARRAY_LENGTH(ends); i++) {
		struct epoch epoch = upgraded_epoch(false);

		assert_true(give(&epoch, ends[i], &busy) & 1U << ACTION_FREEZE_TX);
		assert_false(epoch_is_broken(&epoch));
	}
}

TEST(an_abrupt_close_replays_and_then_resets_and_then_tells)
{
	const unsigned later = 1U << ACTION_RESET | 1U << ACTION_TELL;
	struct epoch epoch = upgraded_epoch(false), overdue;

	assert_false(give(&epoch, (struct epoch_event){ .kind = EVENT_CLOSE }, &busy) & later);
	overdue = epoch;
	assert_true(give(&overdue, (struct epoch_event){ .kind = EVENT_OVERDUE }, &busy) & 1U << ACTION_RESET);
	give(&epoch, (struct epoch_event){ .kind = EVENT_TX_FROZEN }, &busy);

	unsigned due = give(&epoch, (struct epoch_event){ .kind = EVENT_REPLAY_CLAIMED, .flag = true }, &busy);

	assert_int_equal(due & (later | 1U << ACTION_REPLAY), later | 1U << ACTION_REPLAY);
	assert_true(ACTION_REPLAY < ACTION_RESET && ACTION_RESET < ACTION_TELL);
}

TEST(a_failed_exec_does_not_undo_an_abandonment)
{
	struct epoch epoch = upgraded_epoch(true);

	give(&epoch, (struct epoch_event){ .kind = EVENT_ABANDON, .reason = REASON_CLOSED }, &busy);
	give(&epoch, (struct epoch_event){ .kind = EVENT_EXEC_FAILED, .flag = true }, &busy);
	assert_int_equal(epoch.urgency, URGENCY_FORCED);
	assert_int_equal(epoch.patience, PATIENCE_ABANDONED);
}

TEST(a_failed_link_is_blamed_only_if_nothing_explains_it)
{
	struct epoch failed = upgraded_epoch(false), died, left;
	struct link_view down = busy;

	down.state = LINK_DOWN;
	give(&failed, (struct epoch_event){ .kind = EVENT_LOOK }, &down);
	died = left = failed;
	give(&died, (struct epoch_event){ .kind = EVENT_PEER_GONE, .reason = REASON_PEER_DIED }, &down);
	hear(&left, (struct notice){ UPGRADED | NOTICE_STOP, REASON_IDLE, .start = START }, &down);
	assert_int_equal(epoch_final_reason(&failed), REASON_LINK_FAILED);
	assert_int_equal(epoch_final_reason(&died), REASON_PEER_DIED);
	assert_int_equal(epoch_final_reason(&left), REASON_IDLE);
}

TEST(a_reason_that_only_the_peer_has_is_not_ours)
{
	assert_int_equal(epoch_peers_reason(REASON_MEMLOCK), REASON_MEMLOCK);
	assert_int_equal(epoch_peers_reason(REASON_EXEC), REASON_PEER_LEFT);
	assert_int_equal(epoch_peers_reason(UINT32_MAX), REASON_PEER_LEFT);
}

TEST(an_unseen_write_resets_the_stream)
{
	struct epoch epoch = upgraded_epoch(true);

	assert_true(give(&epoch, (struct epoch_event){ .kind = EVENT_WRITTEN_UNSEEN }, &busy) & 1U << ACTION_RESET);
}

TEST(an_unseen_read_of_a_replay_is_harmless_unless_it_repeats_bytes)
{
	for (uint64_t from = CONSUMED - 1; from <= CONSUMED; from++) {
		struct epoch epoch = upgraded_epoch(false);

		hear(&epoch, (struct notice){ REPLAYING, .start = START, .from = from, .to = RECEIVED }, &busy);
		give(&epoch, (struct epoch_event){ .kind = EVENT_READ_UNSEEN, .count = 5 }, &busy);
		assert_int_equal(epoch_is_broken(&epoch), from < CONSUMED);
		assert_int_equal(epoch_plan(&epoch, &busy).source, READ_ANCHOR);
	}
}

int main(void)
{
	return unit_run("epoch", NULL, NULL);
}
