#include "rstream/stream/patrol.h"

#include "rstream/base/clock.h"
#include "rstream/base/log.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/local.h"
#include "rstream/stream/release.h"

enum { STALLED_TICKS = 3 };

static const uint64_t FULL_WINDOW_PATIENCE = 200 * MILLISECOND, FABRIC_TICK = 250 * MILLISECOND;
static const uint64_t OFFER_PATIENCE = 30 * SECOND, CONNECT_PATIENCE = 3 * SECOND, SUSPECT_PATIENCE = SECOND;
static const uint64_t REPLAY_RETRY = 5 * MILLISECOND;
static const uint64_t LINGER = 10 * SECOND, IDLE_TICK = 7 * SECOND, REPORT_TICK = 250 * MILLISECOND;

static uint64_t leave(struct stream *stream, enum reason reason)
{
	epoch_leave(stream, reason, URGENCY_GENTLE);
	return NEVER;
}

void patrol_starved(struct stream *stream)
{
	stream->room_edges++;
	if (stream->epoch.starved_since || !stream->link)
		return;
	stream->epoch.starved_since = clock_now();
	stream->epoch.starved_acked = stream->link->acked;
	stream_post(stream);
}

static uint64_t watch_setup(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;
	uint64_t deadline = epoch->active_at + (epoch->greeted ? CONNECT_PATIENCE : OFFER_PATIENCE);

	if (epoch->greeted && stream->link->state != LINK_CONNECTING)
		return NEVER;
	return now < deadline ? deadline : leave(stream, epoch->greeted ? REASON_LINK_FAILED : REASON_NO_PEER);
}

static uint64_t watch_window(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;
	struct link *link = stream->link;

	if (!epoch->starved_since)
		return NEVER;
	if (now < epoch->starved_since + FULL_WINDOW_PATIENCE)
		return epoch->starved_since + FULL_WINDOW_PATIENCE;
	link->ops->refresh_tx(link);
	if (stream->route[TX] != ROUTE_CAREFUL && link_is_roomy(link, link->written - link->acked)) {
		epoch->starved_since = 0;
		return NEVER;
	}
	if (link->acked == epoch->starved_acked)
		return leave(stream, REASON_SLOW_READER);
	epoch->starved_since = now;
	epoch->starved_acked = link->acked;
	return now + FULL_WINDOW_PATIENCE;
}

/* The writer says over the control channel how far it has come, and the reader checks that the link keeps up. */
static uint64_t watch_fabric(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;
	struct handback *state = &epoch->state;
	struct link *link = stream->link;

	if (stream_is_on_shm(stream) || !epoch->greeted)
		return NEVER;
	if (now < epoch->tick_at)
		return epoch->tick_at;

	bool wrote = link->written != state->mine.written, behind = link->received < state->theirs.written;

	link->ops->refresh_tx(link);
	state->mine.written = link->written;
	if (wrote && link->acked != link->written)
		epoch_tell(stream);
	epoch->stalled_ticks = behind && link->received == epoch->arrived ? epoch->stalled_ticks + 1 : 0;
	epoch->arrived = link->received;
	if (epoch->stalled_ticks > STALLED_TICKS)
		return leave(stream, REASON_LINK_FAILED);
	epoch->dormant = !wrote && !behind;
	epoch->tick_at = now + FABRIC_TICK;
	return epoch->dormant ? NEVER : epoch->tick_at;
}

static uint64_t traffic_of(const struct stream *stream)
{
	return stream->link->written + stream->link->consumed + stream->heat;
}

/* On a grid, so that all idle streams share one wake-up. */
static uint64_t next_tick(uint64_t now)
{
	uint64_t tick = report_wanted() ? REPORT_TICK : least(IDLE_TICK, most(settings.idle * SECOND / 4, REPORT_TICK));

	return (now / tick + 1) * tick;
}

static uint64_t watch_idleness(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;
	uint64_t traffic = traffic_of(stream), limit = settings.idle * SECOND;

	release_report(stream);
	if (traffic != epoch->traffic && stream->link->state != LINK_CONNECTING) {
		epoch->traffic = traffic;
		epoch->active_at = now;
	}
	if (limit && now >= epoch->active_at + limit)
		epoch_leave(stream, REASON_IDLE, URGENCY_QUIET);
	return limit && !epoch->urgency ? epoch->active_at + limit : NEVER;
}

/* An anchor that has ended while the link's fate stays unknown: the peer is stuck, or lost its socket unawares. */
static uint64_t watch_anchor(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;

	if (!epoch->suspect_since || epoch->orphaned || handback_fate_known(&epoch->state))
		return NEVER;
	if (now < epoch->suspect_since + SUSPECT_PATIENCE)
		return epoch->suspect_since + SUSPECT_PATIENCE;
	if (epoch->urgency && anchor_poll(stream->fd) & POLLHUP && anchor_state(stream->fd) == TCP_CLOSE &&
	    now > epoch->suspect_since + (stream_is_on_shm(stream) ? 0 : LINGER))
		epoch_orphan(stream, REASON_CLOSED);
	else
		leave(stream, REASON_CLOSED);
	return now + SUSPECT_PATIENCE;
}

static uint64_t watch_churn(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;

	if (!settings.test_churn || !epoch->greeted || stream->link->state == LINK_CONNECTING)
		return NEVER;
	if (!epoch->churn_at)
		epoch->churn_at = now + local_random() % (settings.test_churn * MICROSECOND);
	return now < epoch->churn_at ? epoch->churn_at : leave(stream, REASON_REQUESTED);
}

static uint64_t watch_leaving(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;

	/* An heir that waits for this hand-back is worth any wait, and so are bytes that the anchor has yet to take. */
	if (epoch->closing && now > epoch->leaving_since + LINGER && !kin_is_contested(&stream->kin) &&
	    epoch_is_tx_done(stream))
		release_by_force(stream);
	if (epoch->replay_refused)
		return now + REPLAY_RETRY;
	return epoch->urgency >= URGENCY_QUIET && epoch->channel ? now + SUSPECT_PATIENCE : NEVER;
}

uint64_t patrol_attend(struct stream *stream, uint64_t now)
{
	struct epoch *epoch = &stream->epoch;
	uint64_t due = NEVER;

	if (kin_is_contested(&stream->kin))
		epoch_leave(stream, REASON_SHARED, URGENCY_FORCED);
	else if (owner_is_contested(stream))
		epoch_leave(stream, REASON_EPOLL, URGENCY_QUIET);
	epoch_step(stream);
	if (!stream_is_engaged(stream) || !stream->link)
		return NEVER;
	if (!epoch->urgency) {
		due = least(watch_setup(stream, now), watch_window(stream, now));
		due = least(due, least(watch_fabric(stream, now), watch_churn(stream, now)));
	}
	bool ticking = epoch->urgency < URGENCY_QUIET;

	if (ticking)
		due = least(due, watch_idleness(stream, now));
	due = least(due, watch_anchor(stream, now));
	epoch_step(stream);
	if (!stream_is_engaged(stream))
		return NEVER;
	epoch->calm_until = least(due, watch_leaving(stream, now));
	return least(epoch->calm_until, ticking ? next_tick(now) : NEVER);
}

uint64_t patrol_glance(const struct stream *stream, uint64_t now)
{
	const struct epoch *epoch = &stream->epoch;

	if (!stream_is_engaged(stream) || !stream->link || epoch->urgency || now >= epoch->calm_until ||
	    traffic_of(stream) != epoch->traffic)
		return 0;
	return least(epoch->calm_until, next_tick(now));
}

void patrol_anchor(struct stream *stream, uint32_t events)
{
	struct epoch *epoch = &stream->epoch;

	/* The event may be left over from an earlier socket in this place, so the anchor is asked again. */
	if (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))
		events = anchor_poll(stream->fd);
	if (events & (POLLRDHUP | POLLHUP | POLLERR) && !epoch->suspect_since) {
		epoch->suspect_since = clock_now();
		stream_post(stream);
	}
	epoch_step(stream);
	if (stream_is_engaged(stream) && events & (POLLHUP | POLLERR))
		stream_hand_back(stream, REASON_CLOSED, URGENCY_GENTLE);
	if (!stream_is_engaged(stream))
		return;
	/* What the anchor says of a direction that is steady on the link is no news to anybody. */
	if ((!stream_is_steady(stream, RX) && events & ~POLLOUT) || (!stream_is_steady(stream, TX) && events & POLLOUT))
		stream_notify(stream);
}
