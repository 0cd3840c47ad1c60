#include "rstream/stream/lease.h"

#include <netinet/tcp.h>

#include "rstream/base/clock.h"
#include "rstream/peer/peer.h"
#include "rstream/stream/step.h"
#include "rstream/stream/timers.h"

/* Streams are probed together, so that they share wake-ups, but not so many that a queue of packets overflows. */
enum { STREAMS_TOGETHER = 128, GROUPS = 50 };
/* Probes cost CPU. Idle streams beyond this many give up their links instead. */
enum { MOST_IDLE = 256 };
/* In seconds. A program's keep-alive that is shorter would fire between our probes. */
enum { SHORTEST_OWN_IDLE = 5 };
/* A stream that is leaving stops probing after this many. */
enum { MOST_UNANSWERED = 4 };

static const uint64_t PERIOD = 2500 * MILLISECOND, PROBE_TIME = 20 * MILLISECOND, ANSWER_TIME = 500 * MILLISECOND;
/* The kernel sends no probe while it has heard from the peer more lately than this. */
static const uint64_t FRESH = SECOND;
static const uint64_t CLEAR_AHEAD = 1500 * MILLISECOND, LOOK_AGAIN = 5 * SECOND;

void lease_end_probe(struct stream *stream)
{
	struct lease *lease = &stream->lease;

	if (lease->step != LEASE_PROBING)
		return;
	anchor_set_keepalive(stream->anchor.fd, &lease->keepalive);
	lease->step = LEASE_AWAITING;
}

void lease_drop(struct stream *stream)
{
	lease_end_probe(stream);
	stream->lease = (struct lease){ 0 };
}

static uint64_t leave(struct stream *stream, enum reason reason, enum urgency urgency)
{
	stream_hand_back(stream, reason, urgency);
	return NEVER;
}

static uint64_t next_period(const struct stream *stream, uint64_t now)
{
	uint64_t offset = peer_slot_number(stream->attachment.handle) / STREAMS_TOGETHER % GROUPS * (PERIOD / GROUPS);

	return ((now - offset) / PERIOD + 1) * PERIOD + offset;
}

static bool has_room_for_idle_stream(uint64_t now)
{
	static uint64_t period;
	static unsigned idle;

	idle = period == now / PERIOD ? idle + 1 : 1;
	period = now / PERIOD;
	return idle <= MOST_IDLE || settings.idle_named;
}

static uint64_t begin_probe(struct stream *stream, uint64_t now, bool again)
{
	struct lease *lease = &stream->lease;

	anchor_probe(stream->anchor.fd, &lease->keepalive, again);
	lease->step = LEASE_PROBING;
	lease->probed_at = now;
	return now + PROBE_TIME;
}

/* Whether the kernel would end the connection at the program's next probe, were one of ours still unanswered. */
static bool is_strict(const struct keepalive *keepalive)
{
	return keepalive->on && (keepalive->user_timeout || keepalive->count == 1);
}

/*
 * The kernel ends the connection in place of a probe beyond its count, even if the program has keep-alive off. A
 * program with timeouts of its own needs no second probe, and might lose its connection to one.
 */
static bool may_probe(const struct stream *stream, unsigned unanswered)
{
	if (stream->lease.keepalive.on || stream->anchor.user_timeout)
		return !unanswered;
	return unanswered < least(MOST_UNANSWERED, anchor_option(stream->anchor.fd, IPPROTO_TCP, TCP_KEEPCNT, 1));
}

static uint64_t renew(struct stream *stream, uint64_t now)
{
	struct lease *lease = &stream->lease;
	struct anchor_contact contact = anchor_contact(stream->anchor.fd);
	uint64_t traffic = timers_traffic(stream);
	bool idle = traffic == lease->traffic;

	lease->traffic = traffic;
	lease->keepalive = anchor_keepalive(stream->anchor.fd);
	/* Its own probes would run on a busy connection, where TCP sends none, and one lost packet would end it. */
	if (is_strict(&lease->keepalive) && lease->keepalive.idle < SHORTEST_OWN_IDLE && !idle &&
	    !stream->search.discovery.local) {
		stream->policy.pin = stream->policy.pin ?: REASON_FEATURE;
		return leave(stream, REASON_FEATURE, URGENCY_GENTLE);
	}
	if (contact.silence < FRESH)
		return next_period(stream, now);
	if (stream->session.epoch.urgency)
		return may_probe(stream, contact.unanswered) ? begin_probe(stream, now, false) : NEVER;
	if (contact.unanswered)
		return leave(stream, REASON_CUT, URGENCY_GENTLE);
	if (idle && !has_room_for_idle_stream(now))
		return leave(stream, REASON_IDLE, URGENCY_QUIET);
	return begin_probe(stream, now, false);
}

static uint64_t clear(struct stream *stream, uint64_t now)
{
	struct lease *lease = &stream->lease;
	struct anchor_contact contact = anchor_contact(stream->anchor.fd);

	lease->keepalive = anchor_keepalive(stream->anchor.fd);
	lease->must_clear = contact.unanswered && is_strict(&lease->keepalive);
	if (!lease->must_clear)
		return NEVER;

	uint64_t own_idle = lease->keepalive.idle * SECOND, silence = contact.silence + CLEAR_AHEAD;

	return silence < own_idle ? now + least(own_idle - silence, LOOK_AGAIN) : begin_probe(stream, now, true);
}

/*
 * A dead peer's reset may have been lost, and its kernel answers a probe with another. After a link's failure, an
 * answer shows that there is no partition.
 */
static bool is_leased(const struct stream *stream)
{
	const struct epoch *epoch = &stream->session.epoch;

	if (!stream_is_engaged(stream))
		return false;
	return !epoch->urgency || (epoch->contact == CONTACT_LOST && !epoch_knows_end(epoch)) ||
	       (stream->timers.link_down_since && epoch->tx < TX_FROZEN);
}

static uint64_t await_answer(struct stream *stream, uint64_t now)
{
	struct lease *lease = &stream->lease;
	struct anchor_contact contact = anchor_contact(stream->anchor.fd);
	uint64_t deadline = lease->probed_at + ANSWER_TIME + 2 * contact.round_trip;
	bool answered = contact.silence < now - lease->probed_at + FRESH / 2;

	/* On a busy host the kernel's timer may be late. */
	if (!answered && !contact.unanswered && lease->step == LEASE_PROBING && now < deadline)
		return now + PROBE_TIME;
	if (!answered && now < deadline)
		return deadline;
	lease_end_probe(stream);
	lease->step = LEASE_RESTING;
	if (answered) {
		lease->must_clear = false;
		return is_leased(stream) ? next_period(stream, now) : NEVER;
	}
	lease->must_clear = !lease->must_clear && is_strict(&lease->keepalive);
	/* The program's own call may have taken the options back before the probe had left. */
	if (is_leased(stream) && !contact.unanswered && !contact.is_sending)
		return renew(stream, now);
	/* One lost packet is no cut. */
	if (is_leased(stream) && contact.unanswered == 1 && !contact.is_sending &&
	    may_probe(stream, contact.unanswered))
		return begin_probe(stream, now, false);
	if (is_leased(stream))
		leave(stream, REASON_CUT, URGENCY_GENTLE);
	if (lease->must_clear)
		return clear(stream, now);
	return is_leased(stream) ? next_period(stream, now) : NEVER;
}

uint64_t lease_serve(struct stream *stream, uint64_t now)
{
	struct lease *lease = &stream->lease;

	if (lease->step == LEASE_RESTING && !lease->must_clear) {
		if (!is_leased(stream))
			return lease->due = NEVER;
		if (!lease->due || lease->due == NEVER)
			lease->due = next_period(stream, now);
	}
	if (now < lease->due)
		return lease->due;
	if (lease->step != LEASE_RESTING)
		return lease->due = await_answer(stream, now);
	if (lease->must_clear && (lease->due = clear(stream, now)) != NEVER)
		return lease->due;
	return lease->due = is_leased(stream) ? renew(stream, now) : NEVER;
}
