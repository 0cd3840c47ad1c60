#include "rstream/stream/timers.h"

#include "rstream/base/log.h"
#include "rstream/base/random.h"
#include "rstream/peer/peer.h"
#include "rstream/stream/pooled.h"
#include "rstream/stream/step.h"

enum { LOOKS_IN_USER_TIMEOUT = 16 };
/* Credit on a fabric is lazy, so this much may only seem unread. No receive buffer is smaller. */
enum { SEEMINGLY_UNREAD = 4096 };

static const uint64_t FULL_WINDOW_PATIENCE = 200 * MILLISECOND;
static const uint64_t OFFER_PATIENCE = 30 * SECOND, CONNECT_PATIENCE = 3 * SECOND, SUSPECT_PATIENCE = SECOND;
static const uint64_t REPLAY_RETRY = 5 * MILLISECOND, SILENT_PEER_PATIENCE = 10 * MILLISECOND;
static const uint64_t NOTICE_PATIENCE = 8 * SECOND, LOOK_FOR_DELIVERY = 250 * MILLISECOND;
static const uint64_t ANSWER_PATIENCE = 5 * SECOND, LINGER = 10 * SECOND, IDLE_TICK = 7 * SECOND,
		      REPORT_TICK = 250 * MILLISECOND;
static const uint64_t SHORTEST_LOOK = 10 * MILLISECOND;

static uint64_t leave(struct stream *stream, enum reason reason)
{
	session_record_leave(&stream->session, reason);
	return NEVER;
}

static bool is_greeted(const struct stream *stream)
{
	return stream->session.epoch.contact != CONTACT_OFFERED;
}

/* The next write brings the service thread back. */
static uint64_t lie_dormant(struct stream *stream)
{
	stream->timers.dormant = true;
	stream->used_at[TX] |= 1;
	return NEVER;
}

void timers_starved(struct stream *stream)
{
	stream->waiting.room_edges++;
	if (stream->timers.starved_since || !stream->session.link)
		return;
	stream->timers.starved_since = clock_now();
	stream->timers.starved_acked = stream->session.link->acked;
	stream_post(stream);
}

static uint64_t watch_setup(struct stream *stream, uint64_t now)
{
	bool greeted = is_greeted(stream);
	uint64_t deadline = stream->timers.active_at + (greeted ? CONNECT_PATIENCE : OFFER_PATIENCE);

	if (greeted && stream->session.link->state != LINK_CONNECTING)
		return NEVER;
	if (now < deadline)
		return deadline;
	return leave(stream, greeted ? REASON_LINK_FAILED : REASON_NO_PEER);
}

/* Leaves a pooled link that the peer has not come to. */
static uint64_t watch_answer(struct stream *stream, uint64_t now)
{
	uint64_t deadline = stream->timers.began + ANSWER_PATIENCE;

	pooled_find_handle(stream);
	if (!stream->attachment.header || stream->attachment.peer_handle)
		return NEVER;
	/* Whoever has ended the connection knew nothing of the request, and the end must not wait for it. */
	if (now < deadline && !stream->timers.suspect_since)
		return deadline;
	return leave(stream, REASON_PEER_LEFT);
}

static uint64_t watch_window(struct stream *stream, uint64_t now)
{
	struct stream_timers *timers = &stream->timers;
	struct link *link = stream->session.link;

	if (!timers->starved_since)
		return NEVER;
	if (now < timers->starved_since + FULL_WINDOW_PATIENCE)
		return timers->starved_since + FULL_WINDOW_PATIENCE;
	link->ops->refresh_tx(link);
	if (stream->route[TX] != ROUTE_CAREFUL && link_is_writable(link)) {
		timers->starved_since = 0;
		return NEVER;
	}
	if (link->acked == timers->starved_acked)
		return leave(stream, link->failure ?: REASON_SLOW_READER);
	timers->starved_since = now;
	timers->starved_acked = link->acked;
	return now + FULL_WINDOW_PATIENCE;
}

static uint64_t look_interval(const struct stream *stream, uint64_t longest)
{
	if (!stream->anchor.user_timeout)
		return longest;
	return least(most(stream->anchor.user_timeout / LOOKS_IN_USER_TIMEOUT, SHORTEST_LOOK), longest);
}

/* Only the kernel can time a connection out, so bytes that wait go there early in a TCP_USER_TIMEOUT. */
static uint64_t watch_delivery(struct stream *stream, uint64_t now)
{
	struct stream_timers *timers = &stream->timers;
	struct peer *peer = stream->attachment.peer;
	struct link *link = stream->session.link;

	if (!stream->anchor.user_timeout)
		return NEVER;
	if (now < timers->delivery_at)
		return timers->delivery_at;
	link->ops->refresh_tx(link);

	uint64_t residue = link->written - link->acked;
	bool stalled = timers->undelivered && link->acked == timers->delivery_acked;

	if (stalled && residue > (link_has_exact_credit(link) ? 0 : SEEMINGLY_UNREAD))
		return leave(stream, REASON_SLOW_READER);
	if (stalled && peer && peer_is_unreachable(peer))
		return leave(stream, REASON_LINK_FAILED);
	timers->undelivered = residue;
	timers->delivery_acked = link->acked;
	timers->delivery_at = now + look_interval(stream, SECOND);
	return residue ? timers->delivery_at : lie_dormant(stream);
}

/* On a grid, so that all idle streams share one wake-up. */
static uint64_t next_tick(uint64_t now)
{
	uint64_t tick = report_wanted() ? REPORT_TICK : least(IDLE_TICK, most(settings.idle * SECOND / 4, REPORT_TICK));

	return (now / tick + 1) * tick;
}

static uint64_t watch_idleness(struct stream *stream, uint64_t now)
{
	struct stream_timers *timers = &stream->timers;
	uint64_t traffic = timers_traffic(stream), limit = settings.idle * SECOND;

	stream_report(stream);
	if (traffic != timers->traffic && stream->session.link->state != LINK_CONNECTING) {
		timers->traffic = traffic;
		timers->active_at = now;
	}
	if (limit && now >= timers->active_at + limit)
		session_record(&stream->session, EVENT(LEAVE, .reason = REASON_IDLE, .urgency = URGENCY_QUIET));
	return limit && !stream->session.epoch.urgency ? timers->active_at + limit : NEVER;
}

/*
 * An anchor that has ended, or has bytes, with no word from the peer: it is stuck, or has used its socket past its
 * library's sight.
 */
static uint64_t watch_anchor(struct stream *stream, uint64_t now)
{
	const struct epoch *epoch = &stream->session.epoch;
	uint64_t since = stream->timers.suspect_since;

	/* On a fabric a silent peer is no more than that, until the anchor has failed or holds bytes that have no
	 * place. */
	if (!since && (epoch->incoming.bare || epoch->anchor_failed))
		since = stream->timers.suspect_since = now;
	if (!since || (epoch->contact == CONTACT_LOST && epoch->shared_offsets) || epoch->link_given_up ||
	    epoch_is_broken(epoch) || epoch_knows_end(epoch))
		return NEVER;
	if (now < since + SUSPECT_PATIENCE)
		return since + SUSPECT_PATIENCE;
	if (epoch->urgency && (epoch->incoming.bare || anchor_state(stream->anchor.fd) == TCP_CLOSE) &&
	    now > since + (epoch->shared_offsets ? 0 : NOTICE_PATIENCE))
		session_record(&stream->session, EVENT(PEER_GONE, .reason = REASON_CLOSED));
	else
		leave(stream, anchor_poll(stream->anchor.fd) & POLLRDHUP ? REASON_CLOSED : REASON_PEER_LEFT);
	return now + SUSPECT_PATIENCE;
}

static uint64_t watch_churn(struct stream *stream, uint64_t now)
{
	if (!CHECKED_BUILD || !settings.test_churn || !is_greeted(stream) ||
	    stream->session.link->state == LINK_CONNECTING)
		return NEVER;

	struct stream_timers *timers = &stream->timers;

	if (!timers->churn_at)
		timers->churn_at = now + random_number() % (settings.test_churn * MICROSECOND);
	return now < timers->churn_at ? timers->churn_at : leave(stream, REASON_REQUESTED);
}

/* Nobody waits for a closed stream unless a relative has begun to use it. */
static uint64_t patience_of(struct stream *stream)
{
	struct peer *peer = stream->attachment.peer;

	if (stream->closed && !share_is_contested(&stream->share))
		return LINGER;
	return peer && peer->silent ? SILENT_PEER_PATIENCE : OVERDUE_AFTER;
}

uint64_t timers_overdue(struct stream *stream, uint64_t now)
{
	struct peer *peer = stream->attachment.peer;

	if (stream->session.epoch.urgency != URGENCY_FORCED || stream->session.epoch.escape)
		return NEVER;
	stream->timers.forced_since = stream->timers.forced_since ?: now;

	uint64_t due = stream->timers.forced_since + patience_of(stream);

	if (now < due) {
		stream_step(stream);
		return due;
	}
	if (peer)
		peer->silent = true;
	stream_stop_waiting(stream, EVENT(OVERDUE));
	return now + SUSPECT_PATIENCE;
}

/* In good time before anybody gives up waiting, so that the peer's kernel has the wish for an exact replay by then. */
static uint64_t watch_silence(struct stream *stream, uint64_t now)
{
	const struct epoch *epoch = &stream->session.epoch;
	struct peer *peer = stream->attachment.peer;

	if (epoch->shared_offsets || epoch->urgency < URGENCY_QUIET)
		return NEVER;
	if (epoch->escape == ESCAPE_FENCED && peer && !epoch_is_broken(epoch)) {
		if (peer_will_hear(peer))
			stream_stop_waiting(stream, EVENT(OVERDUE));
		return now + LOOK_FOR_DELIVERY;
	}
	if (epoch->mine.flags & NOTICE_BARE)
		return NEVER;
	stream->timers.quiet_since = stream->timers.quiet_since ?: now;
	if (now < stream->timers.quiet_since + OVERDUE_AFTER / 2)
		return stream->timers.quiet_since + OVERDUE_AFTER / 2;
	stream_step_with(stream, EVENT(IMPATIENT));
	return NEVER;
}

static uint64_t watch_leaving(struct stream *stream, uint64_t now)
{
	uint64_t due = timers_overdue(stream, now);

	if (stream->timers.link_down_since && now < stream->timers.link_down_since + READER_PATIENCE)
		due = least(due, stream->timers.link_down_since + READER_PATIENCE);

	/* For its heirs, a closed stream that has escaped is watched no longer than it would have lingered. */
	if (stream_is_engaged(stream) && stream->closed && stream->session.epoch.escape == ESCAPE_EXACT &&
	    !stream->session.epoch.done.fence) {
		due = stream->timers.forced_since + LINGER;
		if (now >= due)
			stream_stop_waiting(stream, EVENT(ABANDON, .reason = REASON_CLOSED));
	}
	return stream->session.replay_refused ? now + REPLAY_RETRY : due;
}

static uint64_t watch_stay(struct stream *stream, uint64_t now)
{
	static uint64_t (*const watches[])(struct stream *, uint64_t) = {
		watch_setup, watch_window, watch_delivery, watch_churn, cork_serve,
	};
	uint64_t due = NEVER;

	for (size_t i = 0; i < ARRAY_LENGTH(watches); i++)
		due = least(due, watches[i](stream, now));
	return due;
}

uint64_t timers_serve(struct stream *stream, uint64_t now)
{
	uint64_t due = NEVER;

	check_held(&stream->lock);
	if (share_is_contested(&stream->share))
		stream_hand_back(stream, REASON_SHARED, URGENCY_FORCED);
	else if (stream_owner.is_contested(stream))
		stream_hand_back(stream, REASON_EPOLL, URGENCY_FORCED);
	else
		stream_step(stream);
	if (!stream_is_engaged(stream))
		return NEVER;
	if (!stream->session.epoch.urgency)
		due = watch_stay(stream, now);

	bool ticking = stream->session.epoch.urgency < URGENCY_QUIET && stream->session.epoch.reason != REASON_CUT;

	if (ticking)
		due = least(due, watch_idleness(stream, now));
	due = least(due, watch_anchor(stream, now));
	due = least(due, watch_answer(stream, now));
	stream_step(stream);
	if (stream_is_engaged(stream))
		due = least(due, watch_leaving(stream, now));
	if (stream_is_engaged(stream))
		due = least(due, watch_silence(stream, now));
	if (!stream_is_engaged(stream))
		return NEVER;
	stream->timers.calm_until = due;
	return least(due, ticking ? next_tick(now) : NEVER);
}

uint64_t timers_skip_idle(const struct stream *stream, uint64_t now)
{
	const struct stream_timers *timers = &stream->timers;

	if (!stream_is_engaged(stream) || stream->session.epoch.urgency || now >= timers->calm_until ||
	    timers_traffic(stream) != timers->traffic)
		return 0;
	return least(timers->calm_until, next_tick(now));
}

static bool has_stray_bytes(const struct stream *stream, uint32_t events)
{
	return events & EPOLLIN && stream_is_steady(stream, RX) && anchor_unread(stream->anchor.fd);
}

void timers_anchor(struct stream *stream, uint32_t events)
{
	check_held(&stream->lock);
	/* The event may be left over from an earlier socket in this place, so the anchor is asked again. */
	if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))
		events = anchor_poll(stream->anchor.fd);
	if (!stream->timers.suspect_since &&
	    (events & (POLLRDHUP | POLLHUP | POLLERR) || has_stray_bytes(stream, events))) {
		stream->timers.suspect_since = clock_now();
		stream_post(stream);
	}
	if (events & POLLHUP && !epoch_knows_end(&stream->session.epoch) && anchor_has_timed_out(stream->anchor.fd))
		session_time_out(&stream->session);
	stream_step(stream);
	if (stream_is_engaged(stream) && events & (POLLHUP | POLLERR))
		stream_hand_back(stream, REASON_CLOSED, URGENCY_GENTLE);
	if (!stream_is_engaged(stream))
		return;
	/* What the anchor says of a direction that is steady on the link is no news to anybody. */
	if ((!stream_is_steady(stream, RX) && events & ~POLLOUT) || (!stream_is_steady(stream, TX) && events & POLLOUT))
		stream_notify(stream);
}
