#include <errno.h>
#include <string.h>

#include "rstream/session/refill.h"
#include "rstream/session/session.h"

/* With more than this in the anchor's queue, a full window might not fit behind it. */
enum { MOST_QUEUED_AT_START = 16 << 10 };
enum { FEWEST_BYTES_TOLD = 4096 };

const struct session_owner *session_owner;

/* Fills in the result and returns true, or returns false when the action cannot be done now. */
typedef bool action_function(struct session *session, struct epoch_event *result);

static unsigned apply(struct session *session, const struct epoch_event *event)
{
	struct link_view view = link_view(session->link);

	return epoch_step(&session->epoch, event, &view);
}

void session_record(struct session *session, struct epoch_event event)
{
	apply(session, &event);
}

void session_record_leave(struct session *session, enum reason reason)
{
	session_record(session, EVENT(LEAVE, .reason = reason, .urgency = URGENCY_GENTLE));
}

void session_save_error(struct session *session, long result)
{
	/* The kernel repeats EPIPE by itself. */
	if (result < 0 && result != -EAGAIN && result != -EPIPE && result != -ENOTCONN)
		session_record(session, EVENT(ANCHOR_ERROR, .count = -result));
}

void session_tell(struct session *session)
{
	link_post_notice(session->link, &session->epoch.mine, session->anchor->fd);
	session_owner->tell(session);
}

void session_tell_all(struct session *session)
{
	if (session->epoch.done.consumed == session->epoch.mine.consumed)
		return;
	session_tell(session);
	session_record(session, EVENT(TOLD));
}

/* The peer is out of reach, so there is no notice to wait for. */
void session_time_out(struct session *session)
{
	if (!anchor_unread(session->anchor->fd) || session_route(session, RX) == ROUTE_KERNEL) {
		session_record(session, EVENT(ANCHOR_TIMED_OUT));
		return;
	}
	session_save_error(session, -ETIMEDOUT);
	session_record(session, EVENT(PEER_GONE, .reason = REASON_CLOSED));
}

static void fetch_notice(struct session *session)
{
	struct notice notice;

	if (session->link->state == LINK_UP && link_fetch_notice(session->link, session->epoch.theirs.flags, &notice))
		session_record(session, EVENT(NOTICE, .notice = &notice));
}

bool session_count(struct session *session, enum direction direction, uint64_t *count, uint64_t *queued)
{
	const struct anchor *anchor = session->anchor;

	if (session_owner->is_in_kernel(session, direction))
		return false;
	return direction == RX ? anchor_count_read(anchor->fd, count)
			       : anchor_count_written(anchor->fd, anchor->connector, count, queued ?: &(uint64_t){ 0 });
}

static bool publish_ownership(struct session *session, struct epoch_event *result)
{
	struct link_view view = link_view(session->link);

	result->kind = EVENT_OWNERSHIP_PUBLISHED;
	session_owner->publish_ownership(session, epoch_ownership(&session->epoch, &view));
	return true;
}

static bool seal_rx(struct session *session, struct epoch_event *result)
{
	(void)result;
	session->link->ops->seal_rx(session->link);
	/* The writer may have started since the last look. */
	fetch_notice(session);
	return true;
}

static bool freeze_rx(struct session *session, struct epoch_event *result)
{
	*result = EVENT(RX_FROZEN, .count = session->link->ops->freeze_rx(session->link));
	fetch_notice(session);
	return true;
}

static bool claim_salvage(struct session *session, struct epoch_event *result)
{
	*result = EVENT(SALVAGE_CLAIMED, .flag = link_claim(session->link, RX));
	return true;
}

static bool start_reading(struct session *session, struct epoch_event *result)
{
	result->kind = EVENT_READ_COUNTED;
	return session_count(session, RX, &result->count, NULL) &&
	       session_owner->may_start(session, RX, result->count, false);
}

static bool start_writing(struct session *session, struct epoch_event *result)
{
	uint64_t queued;

	if (!session_count(session, TX, &result->count, &queued))
		return false;
	result->kind = EVENT_WRITTEN_COUNTED;
	result->flag = queued > MOST_QUEUED_AT_START;
	if (!session_owner->may_start(session, TX, result->count, result->flag))
		return false;
	/* The reader needs these bytes first, and no later write will push them out. */
	if (queued)
		anchor_push(session->anchor->fd);
	return true;
}

/*
 * A reader that has stopped waiting for us counts on our replaying no more than its notice asks for. An anchor that was
 * reset takes no replay, and a blocked writer would spin on its POLLHUP with the lock that the news needs.
 */
static bool must_hear_first(struct session *session)
{
	const struct epoch *epoch = &session->epoch;

	return !epoch->shared_offsets && session->link->written && !epoch_is_broken(epoch) &&
	       session_owner->has_news(session) && !(anchor_poll(session->anchor->fd) & POLLHUP);
}

/* Bytes with no prefix may be a sign of a call that passed the writer's library by, so they wait for its notice a
 * while. */
static bool find_replay(struct session *session, struct epoch_event *result)
{
	const struct epoch *epoch = &session->epoch;
	int fd = session->anchor->fd;
	unsigned events = anchor_poll(fd);
	struct prefix prefix;
	uint64_t received;
	long length = events & POLLIN && anchor_unread(fd) ? anchor_receive(fd, &prefix, sizeof prefix, MSG_PEEK) : 0;

	if (length > 0 ? epoch->rx == RX_READY : !(events & POLLRDHUP))
		return false;
	if (length <= 0) {
		anchor_count_received(fd, &received);
		/* The kernel counts a FIN as a byte. */
		result->flag = received == epoch->anchor_read + 1;
		result->kind = result->flag ? EVENT_BARE_REPLAY_FOUND : EVENT_ANCHOR_FAILED;
		return result->flag || events & POLLHUP;
	}
	bool matches =
		session->link->consumed && !memcmp(&prefix, &epoch->theirs.tag, least(length, sizeof prefix.tag));

	if (matches && length == sizeof prefix) {
		struct notice notice = { prefix.flags, prefix.reason, .consumed = prefix.consumed, .from = prefix.from,
					 .to = prefix.to };

		session_record(session, EVENT(PREFIX_FOUND, .notice = &notice));
		return true;
	}
	/* A prefix that is cut short can be followed only by a reset. */
	result->kind = matches && anchor_state(fd) == TCP_CLOSE ? EVENT_ANCHOR_FAILED : EVENT_BARE_REPLAY_FOUND;
	return epoch->urgency && (!matches || events & POLLRDHUP);
}

static bool clear_error(struct session *session, struct epoch_event *result)
{
	anchor_take_error(session->anchor->fd);
	result->kind = EVENT_ERROR_CLEARED;
	return true;
}

static bool freeze_tx(struct session *session, struct epoch_event *result)
{
	if (session_owner->defers_replay(session) || must_hear_first(session))
		return false;
	/* Our prefix leaves BARE out, so it must not overtake the notice that has it. */
	if (session->epoch.mine.flags & ~session->epoch.done.flags & NOTICE_BARE &&
	    session->epoch.reason == REASON_UNREAD)
		session_tell(session);
	link_freeze_tx(session->link);
	result->kind = EVENT_TX_FROZEN;
	return true;
}

/* Bytes that have entered the anchor since the link took over have lost their order. */
static bool has_unseen_write(struct session *session)
{
	uint64_t count;
	bool found =
		session->link->written && session_count(session, TX, &count, NULL) && count > session->epoch.mine.start;

	session->saw_unseen_call |= found;
	return found;
}

static bool claim_replay(struct session *session, struct epoch_event *result)
{
	if ((session->epoch.replayed != session->epoch.replay_end || session->epoch.prefix_left) &&
	    !anchor_is_open(session->anchor))
		result->kind = EVENT_REPLAY_FAILED;
	else if (has_unseen_write(session))
		result->kind = EVENT_WRITTEN_UNSEEN;
	else
		*result = EVENT(REPLAY_CLAIMED, .flag = link_claim(session->link, TX));
	return true;
}

static bool replay(struct session *session, struct epoch_event *result)
{
	struct epoch *epoch = &session->epoch;
	struct link *link = session->link;
	size_t length = epoch->prefix_left ?: epoch->replay_end - epoch->replayed;

	epoch->prefix.tag = epoch->mine.tag;

	const uint8_t *bytes = epoch->prefix_left ? (const uint8_t *)(&epoch->prefix + 1) - length
						  : link_tx_span(link, epoch->replayed, &length);
	/* In one packet with the first bytes, so that a death in between cannot deliver the prefix alone. */
	bool more = epoch->prefix_left && epoch->replayed != epoch->replay_end;
	long sent = anchor_replay(session->anchor->fd, bytes, length, more);

	/* The anchor lives on after these, so giving up would leave a gap ahead of the next write. */
	session->replay_refused = sent == -ENOBUFS || sent == -ENOMEM;
	if (sent == -EAGAIN || session->replay_refused)
		return false;
	session_save_error(session, sent);
	session_owner->anchor_carried(session, TX, sent > 0 ? sent : 0, false);
	/* A killed reader's kernel sent a FIN, where with these bytes unread it would have sent a reset. */
	if (sent > 0 && epoch->reason == REASON_PEER_DIED && epoch->shared_offsets &&
	    anchor_poll(session->anchor->fd) & POLLERR)
		session_save_error(session, -ECONNRESET);
	*result = (struct epoch_event){ .kind = sent < 0 ? EVENT_REPLAY_FAILED : EVENT_REPLAYED, .count = sent };
	return true;
}

static bool discard(struct session *session, struct epoch_event *result)
{
	struct link_view view = link_view(session->link);
	uint64_t overlap = epoch_overlap(&session->epoch, &view);
	long taken = anchor_discard(session->anchor->fd, overlap);

	session_save_error(session, taken);
	session_owner->anchor_carried(session, RX, taken > 0 ? taken : 0, false);
	/* An anchor that has ended repeats nothing more. */
	*result = EVENT(ANCHOR_READ, .count = taken > 0 ? (uint64_t)taken : overlap);
	return taken != -EAGAIN;
}

static bool check_landing(struct session *session, struct epoch_event *result)
{
	result->kind = EVENT_LANDED;
	return anchor_unread(session->anchor->fd) >= epoch_landing(&session->epoch);
}

/* What has come ahead of the fence is the writer's own replay, and not its death or its heir's bytes. */
static bool is_exact_replay(struct session *session)
{
	bool ended = anchor_poll(session->anchor->fd) & POLLRDHUP;

	fetch_notice(session);
	if (epoch_wants_fence(&session->epoch))
		return !ended && session->link->ops->peer_has_claimed(session->link);
	anchor_unfence(session->anchor->fd, session->minimum_hops);
	return true;
}

static bool fence(struct session *session, struct epoch_event *result)
{
	const struct epoch *epoch = &session->epoch;
	uint64_t received;

	*result = EVENT(FENCED, .flag = true);
	if (!epoch_wants_fence(epoch)) {
		anchor_unfence(session->anchor->fd, session->minimum_hops);
		return true;
	}
	/* A replay that came in ahead of the fence would be read as it is. */
	result->flag = anchor_fence(session->anchor->fd, session->minimum_hops) &&
		       anchor_count_received(session->anchor->fd, &received) && received <= epoch->theirs.start;
	if (!result->flag && epoch->shared_offsets && anchor_is_fenced(session->anchor->fd))
		result->flag = is_exact_replay(session);
	return true;
}

static bool keep(struct session *session, struct epoch_event *result)
{
	*result = EVENT(KEPT, .flag = session_owner->keep(session));
	return true;
}

static bool refill(struct session *session, struct epoch_event *result)
{
	result->kind = EVENT_REFILLED;
	return !anchor_is_open(session->anchor) || refill_anchor(session);
}

static bool reset(struct session *session, struct epoch_event *result)
{
	if (anchor_is_open(session->anchor))
		anchor_abort(session->anchor->fd, session->epoch.urgency < URGENCY_QUIET);
	result->kind = EVENT_RESET;
	return true;
}

/* A notice for each small read would fill a stopped peer's channel, and the last one could not be delivered. */
static bool is_worth_telling(const struct epoch *epoch, const struct link *link)
{
	return epoch->done.flags != epoch->mine.flags || !link_unread(link) ||
	       epoch->mine.consumed - epoch->done.consumed >= FEWEST_BYTES_TOLD;
}

static bool tell(struct session *session, struct epoch_event *result)
{
	if (!is_worth_telling(&session->epoch, session->link))
		return false;
	session_tell(session);
	result->kind = EVENT_TOLD;
	return true;
}

static bool shut_down(struct session *session, struct epoch_event *result)
{
	static const int how[] = { [1 << RX] = SHUT_RD, [1 << TX] = SHUT_WR, [1 << RX | 1 << TX] = SHUT_RDWR };

	anchor_shut_down(session->anchor->fd, how[epoch_shutdowns(&session->epoch)]);
	result->kind = EVENT_SHUT_DOWN;
	return true;
}

static bool prepare_close(struct session *session, struct epoch_event *result)
{
	struct link_view view = link_view(session->link);

	if (epoch_resets_at_close(&session->epoch, &view))
		session->linger = anchor_set_linger(session->anchor->fd, (struct linger){ .l_onoff = 1 });
	else
		anchor_set_linger(session->anchor->fd, session->linger);
	result->kind = EVENT_CLOSE_PREPARED;
	return true;
}

static bool detach(struct session *session, struct epoch_event *result)
{
	session_owner->detach(session);
	result->kind = EVENT_DETACHED;
	return true;
}

static action_function *const actions[ACTION_END] = {
	[ACTION_PUBLISH_OWNERSHIP] = publish_ownership,
	[ACTION_SEAL_RX] = seal_rx,
	[ACTION_FREEZE_RX] = freeze_rx,
	[ACTION_CLAIM_SALVAGE] = claim_salvage,
	[ACTION_COUNT_READ] = start_reading,
	[ACTION_COUNT_WRITTEN] = start_writing,
	[ACTION_FIND_REPLAY] = find_replay,
	[ACTION_CLEAR_ERROR] = clear_error,
	[ACTION_FREEZE_TX] = freeze_tx,
	[ACTION_CLAIM_REPLAY] = claim_replay,
	[ACTION_REPLAY] = replay,
	[ACTION_DISCARD] = discard,
	[ACTION_CHECK_LANDING] = check_landing,
	[ACTION_FENCE] = fence,
	[ACTION_KEEP] = keep,
	[ACTION_REFILL] = refill,
	[ACTION_RESET] = reset,
	[ACTION_TELL] = tell,
	[ACTION_SHUT_DOWN] = shut_down,
	[ACTION_PREPARE_CLOSE] = prepare_close,
	[ACTION_DETACH] = detach,
};

struct session session_new(struct anchor *anchor, struct link *link, uint64_t tag)
{
	struct session session = { .link = link, .anchor = anchor, .epoch = epoch_new(link->ops->shared_offsets) };

	session.epoch.mine.tag = tag;
	session.corked = anchor_option(anchor->fd, IPPROTO_TCP, TCP_CORK, 0);
	return session;
}

/* In this order, no byte is seen on the link before the notice that says where it belongs. */
void session_look(struct session *session)
{
	session->link->ops->refresh_rx(session->link);
	fetch_notice(session);
}

/* Tells the epoch of bytes that have left the anchor unseen, before the link could give them again. */
static void look_for_unseen_reads(struct session *session)
{
	const struct epoch *epoch = &session->epoch;
	uint64_t count;

	/* After an escape the epoch expects other readers. */
	if (epoch->rx == RX_ON_ANCHOR || epoch->rx >= RX_SALVAGING || epoch->escape || epoch_is_broken(epoch) ||
	    !link_unread(session->link) || (!epoch->urgency && epoch->rx != RX_BOUNDED && !session->link->rx_sealed) ||
	    !session_count(session, RX, &count, NULL) || count <= epoch->anchor_read)
		return;
	/* FIONREAD stops at an urgent byte. */
	if (anchor_poll(session->anchor->fd) & POLLPRI)
		return;
	session_record(session, EVENT(READ_UNSEEN, .count = count - epoch->anchor_read));
	session_record_leave(session, REASON_INLINE);
	session->saw_unseen_call = true;
}

struct session_step session_begin_step(struct session *session)
{
	session_look(session);
	look_for_unseen_reads(session);
	return (struct session_step){ .due = apply(session, &EVENT(LOOK)) };
}

enum epoch_action session_act(struct session *session, struct session_step *step)
{
	while (step->due & ~step->passed_over) {
		enum epoch_action action = __builtin_ctz(step->due & ~step->passed_over);
		struct epoch_event result = { .kind = EVENT_LOOK };

		if (action == ACTION_END)
			return action;

		bool done = actions[action](session, &result);

		/* An owner that refuses a start may have recorded a hand-back. */
		step->due = apply(session, done ? &result : &EVENT(LOOK));
		if (done)
			return action;
		step->passed_over |= 1U << action;
	}
	return ACTION_KINDS;
}
