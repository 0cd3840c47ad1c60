/* Every decision of an epoch: take_event records what happened, advance moves the states, and due names the actions. */
#include "rstream/protocol/epoch.h"

#include <errno.h>

#include "rstream/base/check.h"

#define BIT(number) (1U << (number))

const uint8_t epoch_tx_moves[TX_STATES] = {
	[TX_ON_ANCHOR] = BIT(TX_HOLDING) | BIT(TX_ON_LINK) | BIT(TX_FROZEN),
	[TX_HOLDING] = BIT(TX_ON_LINK) | BIT(TX_FROZEN),
	[TX_ON_LINK] = BIT(TX_FROZEN),
	[TX_FROZEN] = BIT(TX_REPLAYING) | BIT(TX_GONE),
	[TX_REPLAYING] = BIT(TX_REPLAYED) | BIT(TX_GONE),
};

const uint8_t epoch_rx_moves[RX_STATES] = {
	[RX_ON_ANCHOR] = BIT(RX_READY) | BIT(RX_DONE),
	[RX_READY] = BIT(RX_CATCHING_UP) | BIT(RX_BOUNDED) | BIT(RX_DONE),
	[RX_CATCHING_UP] = BIT(RX_ON_LINK) | BIT(RX_BOUNDED) | BIT(RX_DONE),
	[RX_ON_LINK] = BIT(RX_BOUNDED) | BIT(RX_SALVAGING) | BIT(RX_DONE),
	[RX_BOUNDED] = BIT(RX_SALVAGING) | BIT(RX_DONE),
	[RX_SALVAGING] = BIT(RX_DONE),
};

static void move_tx(struct epoch *epoch, enum tx_state state, uint32_t flags)
{
	check(epoch_tx_moves[epoch->tx] & BIT(state));
	epoch->tx = state;
	epoch->mine.flags |= flags;
}

static void move_rx(struct epoch *epoch, enum rx_state state)
{
	check(epoch_rx_moves[epoch->rx] & BIT(state));
	epoch->rx = state;
}

/* What is known. */

static bool said(const struct epoch *epoch, uint32_t flags)
{
	return epoch->mine.flags & flags;
}

static bool heard(const struct epoch *epoch, uint32_t flags)
{
	return epoch->theirs.flags & flags;
}

static uint64_t unread(const struct link_view *link)
{
	return link->received - link->consumed;
}

static bool is_past_start(const struct epoch *epoch)
{
	return heard(epoch, NOTICE_STARTED) && epoch->anchor_read >= epoch->theirs.start;
}

static uint64_t incoming_prefix(const struct epoch *epoch)
{
	return epoch->incoming.prefixed ? PREFIX_SIZE : 0;
}

static uint64_t read_past_start(const struct epoch *epoch)
{
	return is_past_start(epoch) ? epoch->anchor_read - epoch->theirs.start : 0;
}

/*
 * The link offset at which the anchor stands. A read may overtake the news of a whole epoch and take replayed bytes
 * unawares; nothing was consumed from the link then, so `from` is 0 even before it is stated.
 */
static uint64_t anchor_position(const struct epoch *epoch)
{
	uint64_t prefix = incoming_prefix(epoch);

	return is_past_start(epoch) ? epoch->incoming.from + most(read_past_start(epoch), prefix) - prefix : 0;
}

/* The link holds bytes that the program has not had, from there or from a replay. */
static bool has_link_bytes(const struct epoch *epoch, const struct link_view *link)
{
	return epoch->rx != RX_DONE && link->received > most(link->consumed, anchor_position(epoch));
}

/* Bytes of the anchor that are not for the program: a prefix, and then those that it has had from the link. */
uint64_t epoch_overlap(const struct epoch *epoch, const struct link_view *link)
{
	uint64_t position = anchor_position(epoch), prefix = incoming_prefix(epoch);

	if (epoch->rx != RX_BOUNDED)
		return 0;
	return prefix - least(prefix, read_past_start(epoch)) + most(link->consumed, position) - position;
}

uint64_t epoch_received_apart(const struct epoch *epoch, const struct link_view *link)
{
	bool replayed = epoch->shared_offsets ? heard(epoch, NOTICE_REPLAYING) : epoch->incoming.known;

	return replayed ? epoch->incoming.from - incoming_prefix(epoch) : link->consumed;
}

uint64_t epoch_sent_apart(const struct epoch *epoch)
{
	return epoch->mine.from - (said(epoch, NOTICE_PREFIXED) ? PREFIX_SIZE : 0);
}

/* A writer on a fabric that dies before its replay is in the anchor resets that. */
bool epoch_knows_end(const struct epoch *epoch)
{
	if (epoch->rx == RX_BOUNDED)
		return !epoch->shared_offsets || heard(epoch, NOTICE_REPLAYED) ||
		       epoch->incoming.from == epoch->incoming.to;
	return epoch->rx == RX_ON_ANCHOR || epoch->rx >= RX_SALVAGING;
}

static bool no_replay_will_come(const struct epoch *epoch)
{
	return epoch->contact == CONTACT_LOST || heard(epoch, NOTICE_GONE);
}

static bool is_tx_leaving(const struct epoch *epoch)
{
	return epoch->urgency || epoch_is_shut(epoch, TX);
}

static bool has_readers(const struct epoch *epoch)
{
	return epoch->closing < CLOSING_ORDERLY;
}

/* The anchor alone would tell the program something wrong, and no word from the peer can change that. */
static bool is_stranded(const struct epoch *epoch)
{
	return epoch_is_broken(epoch) || epoch->rx == RX_SALVAGING || (epoch->rx == RX_DONE && epoch->error);
}

/* Shared memory can be read to its end with no help from the peer or the service thread. */
static bool can_stay_alone(const struct epoch *epoch)
{
	return epoch->shared_offsets && epoch->rx == RX_SALVAGING && !epoch_is_broken(epoch) && !epoch->error;
}

static bool must_give_up_link(const struct epoch *epoch)
{
	if (!is_stranded(epoch) || !epoch_is_tx_done(epoch))
		return false;
	return epoch->urgency == URGENCY_FORCED || (epoch->urgency == URGENCY_QUIET && !can_stay_alone(epoch));
}

bool epoch_is_settled(const struct epoch *epoch)
{
	if (must_give_up_link(epoch))
		return false;
	return epoch->escape || epoch->done.detached;
}

/* Events. */

/* A closed anchor would answer a prefix with a reset, and a reader past our sight would take it for data. */
static bool rules_out_prefix(enum reason reason, enum urgency urgency)
{
	return urgency == URGENCY_FORCED || (reason == REASON_CLOSED && urgency == URGENCY_QUIET);
}

static void leave(struct epoch *epoch, enum reason reason, enum urgency urgency)
{
	if (!epoch->reason)
		epoch->reason = reason;
	epoch->urgency = most(epoch->urgency, urgency);
	if (!epoch->shared_offsets && (reason == REASON_UNREAD || rules_out_prefix(reason, urgency)))
		epoch->mine.flags |= NOTICE_BARE;
}

static void doom(struct epoch *epoch, enum fate fate)
{
	epoch->fate = most(epoch->fate, fate);
}

static void distrust(struct epoch *epoch)
{
	epoch->contact = CONTACT_LOST;
	leave(epoch, REASON_PEER_BROKEN, URGENCY_GENTLE);
	doom(epoch, FATE_RESETTING);
}

static bool bounds_are_valid(const struct epoch *epoch, uint32_t their_flags, uint64_t from, uint64_t to,
			     const struct link_view *link)
{
	if (epoch->incoming.known)
		return from == epoch->incoming.from && !(their_flags & NOTICE_PREFIXED) == !epoch->incoming.prefixed &&
		       (epoch->incoming.bare ? to >= link->received : to == epoch->incoming.to);
	if (their_flags & NOTICE_PREFIXED && (!from || epoch->shared_offsets))
		return false;
	if (to && !(their_flags & NOTICE_STARTED))
		return false;
	return from <= link->consumed && to >= link->received && to - from <= link->window;
}

static void take_bounds(struct epoch *epoch, uint64_t from, uint64_t to)
{
	epoch->incoming.from = from;
	epoch->incoming.to = to;
	epoch->incoming.known = true;
	epoch->incoming.prefixed = heard(epoch, NOTICE_PREFIXED);
}

static bool notice_is_valid(const struct epoch *epoch, const struct notice *notice, const struct link_view *link)
{
	if (notice->flags & ~NOTICE_ALL || epoch->theirs.flags & ~notice->flags)
		return false;
	if (notice->flags & NOTICE_STARTED && !said(epoch, NOTICE_READY))
		return false;
	if (heard(epoch, NOTICE_STARTED) && notice->start != epoch->theirs.start)
		return false;
	if (notice->flags & NOTICE_STOP && notice->consumed > link->written)
		return false;
	if (notice->flags & NOTICE_REPLAYING)
		return bounds_are_valid(epoch, notice->flags, notice->from, notice->to, link);
	return !(notice->flags & (NOTICE_REPLAYED | NOTICE_PREFIXED));
}

/* A prefix and the notices come by different ways, so either may be the older. */
static struct notice merged(const struct notice *known, struct notice notice)
{
	if (!(notice.flags & NOTICE_REPLAYING)) {
		notice.from = known->from;
		notice.to = known->to;
	}
	notice.flags |= known->flags;
	notice.consumed = most(notice.consumed, known->consumed);
	notice.reason = notice.reason ?: known->reason;
	return notice;
}

static void take_notice(struct epoch *epoch, const struct notice *told, const struct link_view *link)
{
	struct notice whole = epoch->incoming.found ? merged(&epoch->theirs, *told) : *told, *notice = &whole;

	if (!notice_is_valid(epoch, notice, link)) {
		distrust(epoch);
		return;
	}
	epoch->theirs = *notice;
	if (heard(epoch, NOTICE_REPLAYING))
		take_bounds(epoch, notice->from, notice->to);
}

static void take_prefix(struct epoch *epoch, struct notice notice, const struct link_view *link)
{
	notice.flags |= NOTICE_REPLAYING | NOTICE_PREFIXED;
	notice.start = epoch->theirs.start;
	notice.tag = epoch->theirs.tag;
	epoch->incoming.found = true;
	take_notice(epoch, &notice, link);
}

/* With a clean end and nothing before it, the writer had nothing to replay, or its replay has been read unawares. */
static void take_bare_replay(struct epoch *epoch, bool empty, const struct link_view *link)
{
	if (!empty)
		epoch->incoming.bare = true;
	else if (epoch->rx == RX_READY)
		move_rx(epoch, RX_DONE);
	else if (unread(link))
		doom(epoch, FATE_BROKEN);
	else
		take_bounds(epoch, link->consumed, link->consumed);
}

static void take_frozen_rx(struct epoch *epoch, uint64_t from, const struct link_view *link)
{
	if (bounds_are_valid(epoch, epoch->theirs.flags, from, link->received, link))
		take_bounds(epoch, from, link->received);
	else
		distrust(epoch);
}

static void take_frozen_tx(struct epoch *epoch, const struct link_view *link)
{
	bool reader_spoke = heard(epoch, NOTICE_STOP);

	epoch->mine.from = link->acked;
	if (reader_spoke && !epoch->shared_offsets)
		epoch->mine.from = most(link->acked, epoch->theirs.consumed);
	epoch->mine.to = link->written;
	epoch->replayed = epoch->mine.from;
	epoch->replay_end = epoch->mine.to + epoch->unpublished;
	move_tx(epoch, TX_FROZEN, 0);
	/* A reader that has given credit knows of our start, and so knows where to look. */
	if (epoch->shared_offsets || !epoch->mine.from || heard(epoch, NOTICE_BARE))
		return;
	epoch->prefix_left = PREFIX_SIZE;
	epoch->prefix = (struct prefix){ .flags = epoch->mine.flags,
					 .reason = epoch->reason,
					 .consumed = epoch->mine.consumed,
					 .from = epoch->mine.from,
					 .to = epoch->mine.to };
	/* An answer with no prefix needs the channel, and this may be the only way that is left. */
	if (!rules_out_prefix(epoch->reason, epoch->urgency))
		epoch->prefix.flags &= ~NOTICE_BARE;
}

static void take_death(struct epoch *epoch, enum reason reason)
{
	/* A link fails when its peer dies, and may be the first to show it. */
	if (epoch->reason == REASON_LINK_FAILED && reason == REASON_PEER_DIED)
		epoch->reason = REASON_NONE;
	epoch->contact = CONTACT_LOST;
	epoch->link_given_up |= reason != REASON_PEER_DIED;
	leave(epoch, reason, URGENCY_GENTLE);
}

static void take_timeout(struct epoch *epoch, const struct link_view *link)
{
	/* After an escape, somebody may have had the link's bytes from a replay without our knowing. */
	bool link_is_next = is_past_start(epoch) && anchor_position(epoch) <= link->consumed && !epoch->escape;

	leave(epoch, REASON_CLOSED, URGENCY_GENTLE);
	/* A dead writer's reset looks like a timeout when it answers a probe. */
	if (link->durable && epoch->rx == RX_ON_LINK && epoch->contact == CONTACT_LOST && link->state == LINK_DOWN)
		epoch->anchor_failed = true;
	else if (epoch->rx != RX_ON_ANCHOR && epoch->rx < RX_SALVAGING)
		move_rx(epoch, link_is_next ? RX_SALVAGING : RX_DONE);
}

/* They were the next bytes, unless they repeat some that the program has had from the link. */
static void take_unseen_read(struct epoch *epoch, uint64_t count, const struct link_view *link)
{
	if (epoch_overlap(epoch, link))
		doom(epoch, FATE_RESETTING);
	epoch->anchor_read += count;
	epoch->read_unseen = !epoch->incoming.known && epoch->anchor_read > epoch->theirs.start;
}

static void take_close(struct epoch *epoch, const struct epoch_event *event, const struct link_view *link)
{
	leave(epoch, REASON_CLOSED, URGENCY_FORCED);
	if (event->heirs) {
		epoch->closing = CLOSING_FOR_HEIRS;
	} else if (event->flag || has_link_bytes(epoch, link)) {
		epoch->closing = CLOSING_ABRUPTLY;
	} else {
		epoch->closing = CLOSING_ORDERLY;
		if (!event->in_call)
			epoch->shutdowns_asked |= BIT(TX);
	}
}

static void lose_patience(struct epoch *epoch, enum patience patience, const struct epoch_event *event)
{
	epoch->patience = most(epoch->patience, patience);
	epoch->done.kept = false;
	if (!epoch->shared_offsets)
		epoch->mine.flags |= NOTICE_BARE;
	epoch->stop_delivered = event->delivered && epoch->done.flags & NOTICE_BARE;
}

static void take_exit(struct epoch *epoch, const struct epoch_event *event)
{
	leave(epoch, REASON_CLOSED, event->heirs ? URGENCY_FORCED : URGENCY_QUIET);
	if (event->heirs || epoch->escape)
		lose_patience(epoch, PATIENCE_UNWATCHED, event);
	else if (!epoch->closing)
		epoch->closing = CLOSING_AT_EXIT;
}

static void take_failed_exec(struct epoch *epoch, bool only_for_exec)
{
	if (epoch->closing == CLOSING_AT_EXIT)
		epoch->closing = CLOSING_NOT;
	if (epoch->patience == PATIENCE_UNWATCHED)
		epoch->patience = PATIENCE_OVER;
	if (!only_for_exec || epoch->urgency != URGENCY_FORCED)
		return;
	if (epoch->patience == PATIENCE_ABANDONED || epoch->closing)
		return;
	epoch->urgency = URGENCY_QUIET;
	epoch->patience = PATIENCE_LEFT;
	epoch->escape = ESCAPE_NONE;
}

static void take_result(struct epoch *epoch, const struct epoch_event *event, const struct link_view *link)
{
	switch (event->kind) {
	case EVENT_OWNERSHIP_PUBLISHED:
		epoch->done.ownership = epoch_ownership(epoch, link);
		break;
	case EVENT_RX_FROZEN:
		take_frozen_rx(epoch, event->count, link);
		break;
	case EVENT_SALVAGE_CLAIMED:
		if (event->flag)
			move_rx(epoch, RX_SALVAGING);
		else
			doom(epoch, FATE_BROKEN);
		break;
	case EVENT_READ_COUNTED:
		epoch->anchor_read = event->count;
		epoch->mine.flags |= NOTICE_READY;
		move_rx(epoch, RX_READY);
		break;
	case EVENT_WRITTEN_COUNTED:
		epoch->mine.start = event->count;
		if (event->flag)
			move_tx(epoch, TX_HOLDING, NOTICE_STARTED | NOTICE_HOLDING);
		else
			move_tx(epoch, TX_ON_LINK, NOTICE_STARTED);
		break;
	case EVENT_PREFIX_FOUND:
		take_prefix(epoch, *event->notice, link);
		break;
	case EVENT_BARE_REPLAY_FOUND:
		take_bare_replay(epoch, event->flag, link);
		break;
	case EVENT_ANCHOR_FAILED:
		epoch->anchor_failed = true;
		break;
	case EVENT_ERROR_CLEARED:
		epoch->error = 0;
		move_rx(epoch, RX_SALVAGING);
		break;
	case EVENT_TX_FROZEN:
		take_frozen_tx(epoch, link);
		break;
	case EVENT_REPLAY_CLAIMED:
		if (!event->flag)
			epoch->replayed = epoch->mine.to;
		move_tx(epoch, TX_REPLAYING, NOTICE_REPLAYING | (epoch->prefix_left ? NOTICE_PREFIXED : 0));
		break;
	case EVENT_REPLAYED:
		if (epoch->prefix_left)
			epoch->prefix_left -= event->count;
		else
			epoch->replayed += event->count;
		break;
	case EVENT_REPLAY_FAILED:
		move_tx(epoch, TX_GONE, NOTICE_GONE);
		break;
	case EVENT_LANDED:
		move_rx(epoch, RX_DONE);
		break;
	case EVENT_FENCED:
		epoch->done.fence = epoch_wants_fence(epoch);
		if (!event->flag)
			doom(epoch, FATE_RESETTING);
		break;
	case EVENT_KEPT:
		epoch->done.kept = true;
		if (!event->flag)
			doom(epoch, FATE_RESETTING);
		break;
	case EVENT_REFILLED:
		if (epoch->rx != RX_DONE)
			move_rx(epoch, RX_DONE);
		epoch->fate = FATE_WHOLE;
		epoch->error = 0;
		break;
	case EVENT_RESET:
		epoch->fate = FATE_RESET;
		/* Where the link is about to go, the anchor tells of the reset by itself. */
		if (epoch->urgency >= URGENCY_QUIET)
			epoch->error = 0;
		else if (!epoch->error)
			epoch->error = ECONNRESET;
		break;
	case EVENT_TOLD:
		epoch->done.flags = epoch->mine.flags;
		epoch->done.consumed = epoch->mine.consumed;
		break;
	case EVENT_SHUT_DOWN:
		epoch->done.shutdowns |= epoch_shutdowns(epoch);
		break;
	case EVENT_CLOSE_PREPARED:
		epoch->done.reset_at_close = epoch_resets_at_close(epoch, link);
		break;
	case EVENT_DETACHED:
		epoch->done.detached = true;
		break;
	default:
		break;
	}
}

static void take_event(struct epoch *epoch, const struct epoch_event *event, const struct link_view *link)
{
	switch (event->kind) {
	case EVENT_GREETED:
		epoch->contact = most(epoch->contact, CONTACT_GREETED);
		break;
	case EVENT_DECLINED:
		if (epoch->contact == CONTACT_OFFERED)
			leave(epoch, epoch_peers_reason(event->reason), URGENCY_GENTLE);
		break;
	case EVENT_NOTICE:
		take_notice(epoch, event->notice, link);
		break;
	case EVENT_PEER_GONE:
		take_death(epoch, event->reason);
		break;
	case EVENT_ANCHOR_READ:
		epoch->anchor_read += event->count;
		break;
	case EVENT_READ_UNSEEN:
		take_unseen_read(epoch, event->count, link);
		break;
	case EVENT_WRITTEN_UNSEEN:
		doom(epoch, FATE_RESETTING);
		break;
	case EVENT_ANCHOR_ERROR:
		epoch->error = epoch->error ?: (int)event->count;
		break;
	case EVENT_ANCHOR_TIMED_OUT:
		take_timeout(epoch, link);
		break;
	case EVENT_LEAVE:
		leave(epoch, event->reason, event->urgency);
		break;
	case EVENT_UNPUBLISHED:
		epoch->unpublished = event->count;
		leave(epoch, link->state == LINK_UP ? REASON_PEER_LEFT : REASON_LINK_FAILED, URGENCY_GENTLE);
		break;
	case EVENT_RAN_INTO_BREAK:
		if (epoch_is_broken(epoch))
			doom(epoch, FATE_RESETTING);
		break;
	case EVENT_ERROR_TAKEN:
		epoch->error = 0;
		break;
	case EVENT_SHUTDOWN:
		epoch->shutdowns_asked |= event->count;
		if (epoch_is_shut(epoch, RX))
			leave(epoch, REASON_CLOSED, URGENCY_GENTLE);
		break;
	case EVENT_CLOSE:
		take_close(epoch, event, link);
		break;
	case EVENT_EXIT:
		take_exit(epoch, event);
		break;
	case EVENT_EXEC_FAILED:
		take_failed_exec(epoch, event->flag);
		break;
	case EVENT_IMPATIENT:
		if (!epoch->shared_offsets && epoch->urgency)
			epoch->mine.flags |= NOTICE_BARE;
		break;
	case EVENT_OVERDUE:
		if (epoch->urgency == URGENCY_FORCED)
			lose_patience(epoch, PATIENCE_OVER, event);
		break;
	case EVENT_ABANDON:
		leave(epoch, event->reason, URGENCY_FORCED);
		lose_patience(epoch, PATIENCE_ABANDONED, event);
		break;
	default:
		take_result(epoch, event, link);
	}
}

/* Moves that need no action. */

static void follow_link_and_peer(struct epoch *epoch, const struct link_view *link)
{
	if (link->state == LINK_CORRUPT)
		distrust(epoch);
	if (link->state == LINK_DOWN)
		leave(epoch, link->failure ?: REASON_LINK_FAILED, URGENCY_GENTLE);
	if (heard(epoch, NOTICE_STOP | NOTICE_GONE) || (link->tx_frozen && !is_tx_leaving(epoch)))
		leave(epoch, link->failure ?: epoch_peers_reason(epoch->theirs.reason), URGENCY_GENTLE);
}

static void advance_tx(struct epoch *epoch)
{
	if (epoch->tx == TX_HOLDING && heard(epoch, NOTICE_ARRIVED))
		move_tx(epoch, TX_ON_LINK, 0);
	if (epoch->tx == TX_FROZEN && epoch_is_broken(epoch))
		move_tx(epoch, TX_GONE, NOTICE_GONE);
	if (epoch->tx == TX_REPLAYING && epoch->replayed == epoch->replay_end && !epoch->prefix_left)
		move_tx(epoch, TX_REPLAYED, NOTICE_REPLAYED);
	if (epoch->tx == TX_REPLAYING && epoch->fate == FATE_RESET)
		move_tx(epoch, TX_GONE, NOTICE_GONE);
	/* An end of stream after lost bytes would be a lie. */
	if (epoch_is_broken(epoch) && epoch_is_shut(epoch, TX) && has_readers(epoch))
		doom(epoch, FATE_RESETTING);
}

static bool anchor_suffices(const struct epoch *epoch, const struct link_view *link)
{
	return epoch->rx == RX_BOUNDED && !epoch_is_broken(epoch) && epoch_knows_end(epoch) &&
	       !epoch_overlap(epoch, link);
}

/*
 * On a fabric, when the writer will say no more, or nothing more comes by the link: a replay would begin with the byte
 * that is due, and a death would reset the anchor.
 */
static bool needs_no_word(const struct epoch *epoch, const struct link_view *link)
{
	bool may_bring_bytes = link->durable && !epoch->link_given_up;

	if (epoch->shared_offsets || epoch_is_broken(epoch))
		return false;
	if (epoch->contact == CONTACT_LOST && epoch->escape == ESCAPE_EXACT)
		return true;
	if (!heard(epoch, NOTICE_STARTED))
		return epoch->contact == CONTACT_LOST;
	return (epoch->contact == CONTACT_LOST || link->state == LINK_DOWN) && !link->received && !may_bring_bytes;
}

static bool may_finish_rx(const struct epoch *epoch, const struct link_view *link)
{
	switch (epoch->rx) {
	case RX_READY:
	case RX_CATCHING_UP:
	case RX_ON_LINK:
		return needs_no_word(epoch, link);
	case RX_ON_ANCHOR:
		return epoch->urgency || epoch->incoming.known;
	case RX_BOUNDED:
		/* Bytes that were readable stay so: a gentle hand-back keeps the link until the anchor has them too. */
		if (anchor_suffices(epoch, link))
			return !unread(link) || epoch->urgency >= URGENCY_QUIET;
		/* The replay may be waiting for room that only the new reader will make. */
		return epoch->escape && !epoch_is_broken(epoch) && heard(epoch, NOTICE_REPLAYING) &&
		       !no_replay_will_come(epoch) && !epoch_overlap(epoch, link);
	case RX_SALVAGING:
		return !unread(link) && !epoch_is_broken(epoch);
	default:
		return false;
	}
}

/* A writer on a fabric hears of each byte that it need not replay, so that an escape can be exact. */
static bool reports_consumption(const struct epoch *epoch)
{
	return !epoch->shared_offsets && epoch->rx < RX_BOUNDED;
}

/* The writer has died, its link has brought all that it wrote, and its kernel has reset the anchor only as we asked. */
static bool has_outlived_writer(const struct epoch *epoch, const struct link_view *link)
{
	return link->durable && link->state == LINK_DOWN && epoch->rx == RX_ON_LINK && epoch->anchor_failed &&
	       epoch->contact == CONTACT_LOST && !heard(epoch, NOTICE_GONE) && !epoch_is_broken(epoch) &&
	       !epoch->escape;
}

/* On a fabric: whether it can no longer be known what the anchor lacks or repeats. */
static bool has_lost_track(const struct epoch *epoch, const struct link_view *link)
{
	if (epoch->shared_offsets || epoch_knows_end(epoch) || !no_replay_will_come(epoch))
		return false;
	if (heard(epoch, NOTICE_GONE) || epoch->incoming.bare || epoch->escape == ESCAPE_FENCED)
		return true;
	if (epoch->rx != RX_ON_LINK)
		return epoch->error || epoch->link_given_up;
	if (link->durable && !epoch->link_given_up)
		return false;
	return epoch->anchor_failed && !has_outlived_writer(epoch, link);
}

/* A replay with no prefix begins at 0, unless the writer has heard our wish for none. */
static void place_bare_replay(struct epoch *epoch, const struct link_view *link)
{
	if (epoch->shared_offsets || epoch->rx != RX_ON_LINK || epoch->incoming.known || epoch->read_unseen)
		return;
	epoch->incoming.bare |= read_past_start(epoch) > 0;
	if (epoch->incoming.bare && (!said(epoch, NOTICE_BARE) || !link->consumed))
		take_bounds(epoch, 0, link->received);
}

static void advance_rx(struct epoch *epoch, const struct link_view *link)
{
	if (epoch->rx == RX_READY && heard(epoch, NOTICE_STARTED))
		move_rx(epoch, RX_CATCHING_UP);
	if (epoch->rx == RX_CATCHING_UP && is_past_start(epoch))
		move_rx(epoch, RX_ON_LINK);
	place_bare_replay(epoch, link);
	if (epoch->incoming.known && epoch->incoming.bare && !heard(epoch, NOTICE_REPLAYING))
		epoch->incoming.to = link->received;
	if (epoch->rx != RX_ON_ANCHOR && epoch->rx < RX_BOUNDED && epoch->incoming.known)
		move_rx(epoch, RX_BOUNDED);
	if (epoch->read_unseen && epoch->incoming.known) {
		epoch->read_unseen = false;
		if (epoch->incoming.from < link->consumed || epoch->incoming.prefixed)
			doom(epoch, FATE_RESETTING);
	}
	if (heard(epoch, NOTICE_HOLDING) && is_past_start(epoch) && !epoch->urgency)
		epoch->mine.flags |= NOTICE_ARRIVED;
	if (epoch->urgency && (!said(epoch, NOTICE_STOP) || reports_consumption(epoch))) {
		epoch->mine.flags |= NOTICE_STOP;
		epoch->mine.consumed = link->consumed;
	}
	if (has_lost_track(epoch, link))
		doom(epoch, FATE_BROKEN);
	/* Whoever reads past our sight would not discard them. */
	if (epoch->escape && epoch_overlap(epoch, link))
		doom(epoch, FATE_RESETTING);
	if (may_finish_rx(epoch, link))
		move_rx(epoch, RX_DONE);
}

/* Whether the replay, when it comes, is sure to begin with the first byte that the program has not had. */
static bool replay_will_be_exact(const struct epoch *epoch, const struct link_view *link)
{
	if (epoch->rx == RX_BOUNDED)
		return !epoch_overlap(epoch, link);
	if (epoch->shared_offsets)
		return !link->rx_frozen;
	return !link->consumed || (epoch->stop_delivered && epoch->done.consumed == link->consumed);
}

static void advance_escape(struct epoch *epoch, const struct link_view *link)
{
	bool unwatched = epoch->patience >= PATIENCE_UNWATCHED;

	if (!epoch->patience || !has_readers(epoch) || !epoch_is_tx_done(epoch) || is_stranded(epoch))
		return;
	/* The anchor has given its error to us, and would show anybody else a clean end. */
	if (epoch->error) {
		doom(epoch, FATE_BROKEN);
		return;
	}
	if (epoch->rx == RX_DONE || epoch->escape == ESCAPE_EXACT)
		return;
	if (replay_will_be_exact(epoch, link))
		epoch->escape = ESCAPE_EXACT;
	else if (unwatched)
		doom(epoch, FATE_RESETTING);
	else if (epoch->rx != RX_BOUNDED && !epoch->shared_offsets)
		epoch->escape = ESCAPE_FENCED;
}

static void advance(struct epoch *epoch, const struct link_view *link)
{
	follow_link_and_peer(epoch, link);
	advance_tx(epoch);
	advance_rx(epoch, link);
	advance_escape(epoch, link);
	epoch->mine.reason = epoch->reason;
}

/* Actions. */

/* The anchor lacks bytes that only we can replay, or will repeat bytes that only we can discard. */
static bool is_irreplaceable(const struct epoch *epoch, const struct link_view *link)
{
	bool has_residue = epoch->tx >= TX_FROZEN && epoch->mine.from != epoch->replay_end;
	bool may_overlap = link->rx_frozen || (epoch->incoming.known && epoch->incoming.from != epoch->incoming.to);

	return has_residue || (may_overlap && link->received);
}

enum ownership epoch_ownership(const struct epoch *epoch, const struct link_view *link)
{
	bool released = epoch->done.ownership == OWNERSHIP_NONE;
	bool ready = !epoch_is_broken(epoch) && epoch->done.fence == epoch_wants_fence(epoch);

	if (epoch->escape && (released || ready))
		return OWNERSHIP_NONE;
	if (epoch->done.ownership == OWNERSHIP_SAFE && !is_irreplaceable(epoch, link))
		return OWNERSHIP_SAFE;
	return OWNERSHIP_HAZARD;
}

uint64_t epoch_landing(const struct epoch *epoch)
{
	uint64_t end = epoch->theirs.start + incoming_prefix(epoch) + (epoch->incoming.to - epoch->incoming.from);

	return end > epoch->anchor_read ? end - epoch->anchor_read : 0;
}

/*
 * On shared offsets a writer that dies sends a FIN, which must not be read ahead of its residue. A broken stream keeps
 * its fence until it is reset, or that FIN or a replay that repeats bytes could be read in between.
 */
bool epoch_wants_fence(const struct epoch *epoch)
{
	if (!epoch->escape || epoch->fate == FATE_RESET)
		return false;
	if (epoch->escape == ESCAPE_FENCED)
		return epoch->rx < RX_BOUNDED || epoch_is_broken(epoch);
	if (!epoch->shared_offsets || !has_readers(epoch))
		return false;
	return epoch_is_broken(epoch) ? epoch->done.fence : epoch->rx != RX_DONE && !heard(epoch, NOTICE_REPLAYING);
}

/* The anchor's own shutdown waits for the hand-back, or it would refuse a replay. */
unsigned epoch_shutdowns(const struct epoch *epoch)
{
	unsigned possible = 0;

	if (epoch->rx == RX_DONE)
		possible |= BIT(RX);
	if (epoch_is_tx_done(epoch) && !epoch_is_broken(epoch))
		possible |= BIT(TX);
	return epoch->shutdowns_asked & ~epoch->done.shutdowns & possible;
}

/* Nobody but this process can still bring some of its bytes to the anchor. */
static bool holds_only_copy(const struct epoch *epoch)
{
	if (epoch->tx == TX_GONE)
		return epoch->fate != FATE_RESET && epoch_is_broken(epoch);
	return epoch->tx == TX_REPLAYING ||
	       (!epoch->shared_offsets && said(epoch, NOTICE_STARTED) && !epoch_is_tx_done(epoch));
}

/*
 * TCP resets a connection that is closed with bytes unread, and the kernel does not see those on the link. And a death
 * that loses bytes must not show a clean end to whoever reads the peer's anchor past its library.
 */
bool epoch_resets_at_close(const struct epoch *epoch, const struct link_view *link)
{
	if (epoch->closing != CLOSING_AT_EXIT && epoch->closing != CLOSING_ORDERLY)
		return holds_only_copy(epoch);
	return epoch_is_broken(epoch) || !epoch_is_tx_done(epoch) || has_link_bytes(epoch, link);
}

static unsigned due_to_upgrade(const struct epoch *epoch, const struct link_view *link)
{
	unsigned actions = 0;

	if (epoch->contact != CONTACT_GREETED || epoch->urgency || link->state != LINK_UP)
		return 0;
	if (epoch->rx == RX_ON_ANCHOR)
		actions |= BIT(ACTION_COUNT_READ);
	if (epoch->tx == TX_ON_ANCHOR && heard(epoch, NOTICE_READY) && !is_tx_leaving(epoch))
		actions |= BIT(ACTION_COUNT_WRITTEN);
	return actions;
}

static unsigned due_for_tx(const struct epoch *epoch)
{
	if (epoch->tx < TX_FROZEN)
		return is_tx_leaving(epoch) ? BIT(ACTION_FREEZE_TX) : 0;
	if (epoch->tx == TX_FROZEN)
		return BIT(ACTION_CLAIM_REPLAY);
	return epoch->tx == TX_REPLAYING ? BIT(ACTION_REPLAY) : 0;
}

/*
 * On shared offsets the reader only stops the writer, and goes on telling it what it consumes, so that a replay that is
 * long in coming repeats nothing. It fixes the residue itself when there is none, or nobody else to do it.
 */
static unsigned due_to_freeze_rx(const struct epoch *epoch, const struct link_view *link)
{
	if (!epoch->shared_offsets || link->state != LINK_UP || epoch->incoming.known || epoch->rx >= RX_SALVAGING)
		return 0;
	/* A frozen tail that was refused would be refused again, without end. */
	if (link->rx_frozen && epoch->fate >= FATE_RESETTING)
		return 0;
	if (!link->rx_sealed)
		return epoch->urgency ? BIT(ACTION_SEAL_RX) : 0;
	return !unread(link) || link->rx_frozen || no_replay_will_come(epoch) ? BIT(ACTION_FREEZE_RX) : 0;
}

static unsigned due_for_replay_in(const struct epoch *epoch, const struct link_view *link)
{
	/* The notice of the writer's start may be lost with the channel. The anchor's end then says all. */
	bool unplaced = epoch->rx == RX_ON_LINK || (epoch->rx == RX_READY && epoch->urgency);

	if (has_outlived_writer(epoch, link))
		return BIT(ACTION_CLEAR_ERROR);
	if (!epoch->shared_offsets && unplaced && !epoch_is_broken(epoch) && !epoch->escape && !epoch->incoming.bare &&
	    !epoch->anchor_failed && !epoch->read_unseen)
		return BIT(ACTION_FIND_REPLAY);
	if (epoch->rx != RX_BOUNDED || epoch->fate >= FATE_RESETTING)
		return 0;
	if (no_replay_will_come(epoch) && !epoch_knows_end(epoch) && !epoch_is_broken(epoch))
		return BIT(ACTION_CLAIM_SALVAGE);
	/* Until the writer has claimed its replay, what the anchor brings may be from the heir of a dead one. */
	if (epoch_overlap(epoch, link))
		return heard(epoch, NOTICE_REPLAYING) || !epoch->shared_offsets ? BIT(ACTION_DISCARD) : 0;
	return anchor_suffices(epoch, link) ? BIT(ACTION_CHECK_LANDING) : 0;
}

/* The link is about to go, with something on it that the anchor does not know. */
static unsigned due_when_stranded(const struct epoch *epoch, const struct link_view *link)
{
	bool has_bytes = epoch->rx != RX_DONE && unread(link) && !epoch->escape;

	if (!must_give_up_link(epoch) || !has_readers(epoch))
		return 0;
	if (epoch->fate == FATE_RESET)
		return epoch->error ? BIT(ACTION_REFILL) : 0;
	return epoch_is_broken(epoch) && !has_bytes ? BIT(ACTION_RESET) : BIT(ACTION_REFILL);
}

/* TCP would have delivered what was written before the close, and the freeze may have to wait a moment. */
static bool reset_awaits_replay(const struct epoch *epoch)
{
	return epoch->closing == CLOSING_ABRUPTLY && epoch->tx < TX_FROZEN && !epoch_is_broken(epoch) &&
	       !epoch->patience;
}

static bool has_news_to_tell(const struct epoch *epoch)
{
	return epoch->done.flags != epoch->mine.flags || epoch->done.consumed != epoch->mine.consumed;
}

static bool must_reset(const struct epoch *epoch)
{
	if (epoch->fate == FATE_RESET || reset_awaits_replay(epoch))
		return false;
	/* The reset goes ahead of our notice, or the peer's replay would take the error off the peer's anchor. */
	if (epoch->fate == FATE_RESETTING || epoch->closing == CLOSING_ABRUPTLY)
		return true;
	return epoch->patience >= PATIENCE_UNWATCHED && !epoch_is_tx_done(epoch);
}

/* The anchor alone tells the program all that is left to tell. */
static bool is_rx_over(const struct epoch *epoch)
{
	if (epoch->error)
		return false;
	return epoch->fate == FATE_RESET || (epoch->rx == RX_DONE && !epoch_is_broken(epoch));
}

static bool may_end(const struct epoch *epoch, const struct link_view *link)
{
	if (!epoch_is_tx_done(epoch))
		return false;
	if (is_rx_over(epoch))
		return true;
	if (has_readers(epoch))
		return epoch->patience == PATIENCE_ABANDONED && epoch->escape && !is_stranded(epoch);
	/* A closed anchor waits only to swallow bytes that the program has had, which would otherwise cause a reset. */
	return !link->consumed || has_link_bytes(epoch, link) || is_stranded(epoch) || epoch->patience;
}

static unsigned due(const struct epoch *epoch, const struct link_view *link)
{
	unsigned actions = due_to_upgrade(epoch, link) | due_for_tx(epoch) | due_to_freeze_rx(epoch, link) |
			   due_for_replay_in(epoch, link) | due_when_stranded(epoch, link);

	if (epoch->done.ownership != epoch_ownership(epoch, link))
		actions |= BIT(ACTION_PUBLISH_OWNERSHIP);
	if (epoch->done.fence != epoch_wants_fence(epoch))
		actions |= BIT(ACTION_FENCE);
	if (epoch->done.fence && epoch->patience >= PATIENCE_UNWATCHED && !epoch->done.kept && !is_stranded(epoch) &&
	    epoch->shared_offsets)
		actions |= BIT(ACTION_KEEP);
	if (must_reset(epoch))
		actions |= BIT(ACTION_RESET);
	if (has_news_to_tell(epoch) && !reset_awaits_replay(epoch))
		actions |= BIT(ACTION_TELL);
	if (epoch_shutdowns(epoch))
		actions |= BIT(ACTION_SHUT_DOWN);
	if (epoch->done.reset_at_close != epoch_resets_at_close(epoch, link))
		actions |= BIT(ACTION_PREPARE_CLOSE);
	if (epoch->urgency == URGENCY_QUIET && can_stay_alone(epoch) && epoch_is_tx_done(epoch) &&
	    !epoch->done.detached)
		actions |= BIT(ACTION_DETACH);
	if (may_end(epoch, link))
		actions |= BIT(ACTION_END);
	return actions;
}

struct epoch epoch_new(bool shared_offsets)
{
	return (struct epoch){ .shared_offsets = shared_offsets,
			       .done.ownership = shared_offsets ? OWNERSHIP_SAFE : OWNERSHIP_HAZARD };
}

unsigned epoch_step(struct epoch *epoch, const struct epoch_event *event, const struct link_view *link)
{
	check(link->acked <= link->written && link->written - link->acked <= link->window);
	check(link->consumed <= link->received && unread(link) <= link->window);
	take_event(epoch, event, link);
	advance(epoch, link);
	check(epoch->tx < TX_FROZEN || (epoch->mine.from <= epoch->replayed && epoch->replayed <= epoch->replay_end));
	return due(epoch, link);
}

/* The program's calls. */

enum route epoch_route(const struct epoch *epoch, const struct link_view *link, enum direction direction)
{
	if (epoch_is_broken(epoch) || epoch->error)
		return ROUTE_CAREFUL;
	if (direction == TX) {
		if (epoch->tx == TX_ON_ANCHOR || epoch_is_tx_done(epoch))
			return ROUTE_KERNEL;
		return epoch->tx == TX_ON_LINK && !is_tx_leaving(epoch) ? ROUTE_LINK : ROUTE_CAREFUL;
	}
	if (epoch->rx == RX_ON_ANCHOR || epoch->rx == RX_DONE)
		return ROUTE_KERNEL;
	if (epoch->rx == RX_ON_LINK && !epoch->urgency && !link->rx_sealed && !link->rx_frozen &&
	    epoch->anchor_read == epoch->theirs.start)
		return ROUTE_LINK;
	return ROUTE_CAREFUL;
}

/* After an escape, a byte may be taken from the link only if the writer is sure to learn of it before its replay. */
static bool may_consume(const struct epoch *epoch, const struct link_view *link)
{
	return !epoch->escape || epoch->rx == RX_SALVAGING ||
	       (epoch->shared_offsets && epoch->rx < RX_BOUNDED && !link->rx_frozen);
}

struct read_plan epoch_plan(const struct epoch *epoch, const struct link_view *link)
{
	uint64_t position = anchor_position(epoch), overlap = epoch_overlap(epoch, link);
	bool link_is_next = unread(link) && position <= link->consumed;

	if (epoch->rx == RX_DONE || !heard(epoch, NOTICE_STARTED))
		return (struct read_plan){ READ_ANCHOR, UINT64_MAX };
	if (!is_past_start(epoch))
		return (struct read_plan){ READ_ANCHOR, epoch->theirs.start - epoch->anchor_read };
	if (epoch->read_unseen || (link_is_next && !may_consume(epoch, link)))
		return (struct read_plan){ READ_NOTHING, 0 };
	if (link_is_next)
		return (struct read_plan){ READ_LINK, unread(link) };
	if (overlap)
		return (struct read_plan){ READ_DISCARD, overlap };
	if (epoch->rx >= RX_BOUNDED || position > link->consumed)
		return (struct read_plan){ READ_ANCHOR, UINT64_MAX };
	return (struct read_plan){ READ_NOTHING, 0 };
}

/* Reasons. */

bool epoch_blames_transport(unsigned reason)
{
	return reason == REASON_NO_LIBFABRIC || reason == REASON_NO_SODIUM || reason == REASON_NO_PROVIDER ||
	       reason == REASON_MEMLOCK || reason == REASON_LINK_FAILED;
}

enum reason epoch_peers_reason(unsigned reason)
{
	bool mutual = epoch_blames_transport(reason) || reason == REASON_NO_TRANSPORT || reason == REASON_SLOW_READER ||
		      reason == REASON_IDLE || reason == REASON_CLOSED || reason == REASON_MEMORY ||
		      reason == REASON_VERSION || reason == REASON_BULK || reason == REASON_FAR ||
		      reason == REASON_SPARSE || reason == REASON_UNBATCHED || reason == REASON_UPGRADING ||
		      reason == REASON_UNREAD || reason == REASON_CUT || reason == REASON_COUNTERS ||
		      reason == REASON_ROUTE || reason == REASON_PROXY;

	if (reason == REASON_SWITCHED_OFF)
		return REASON_PEER_OFF;
	return mutual ? reason : REASON_PEER_LEFT;
}

enum reason epoch_final_reason(const struct epoch *epoch)
{
	/* The link shows that the peer has left before its notice says why. */
	bool guessed = epoch->reason == REASON_LINK_FAILED || epoch->reason == REASON_PEER_LEFT ||
		       (epoch->reason == REASON_PEER_DIED && !epoch->shared_offsets);

	if (guessed && epoch->theirs.reason)
		return epoch_peers_reason(epoch->theirs.reason);
	return epoch->reason ?: REASON_CLOSED;
}
