/*
 * Begins an epoch with a peer and a link, and turns what that peer then says into events. With the stream's lock. The
 * stream may be cold after any of these.
 */
#include "rstream/base/clock.h"
#include "rstream/base/random.h"
#include "rstream/peer/peer.h"
#include "rstream/upgrade/parts.h"

static enum reason obstacle_in_anchor(const struct stream *stream)
{
	/* shutdown(SHUT_RD) leaves the connection established, and may have been a relative's. */
	if (!anchor_is_open(&stream->anchor) || anchor_poll(stream->anchor.fd) & POLLRDHUP)
		return REASON_CLOSED;
	return anchor_has_rare_option(stream->anchor.fd) ? REASON_FEATURE : REASON_NONE;
}

enum reason stream_engage(struct stream *stream, struct peer *peer, struct link *link, unsigned transport)
{
	enum reason why = obstacle_in_anchor(stream);

	check_held(&stream->lock);
	if (why)
		return stream->policy.pin = why;
	if (!syn_capture_settle(stream))
		return REASON_UPGRADING;

	struct session session = session_new(&stream->anchor, link, link_needs_progress(link) ? random_number() : 0);

	if (!share_set_ownership(&stream->share, session.epoch.done.ownership, peer->who.pid))
		return REASON_SHARED;

	uint64_t handle = peer_take_slot(peer, stream), now = clock_now();

	if (!handle || (!stream->deferred && loop_watch(stream->anchor.fd, ANCHOR_EVENTS, &stream->source)))
		why = REASON_DESCRIPTORS;
	else
		why = stream_owner.engage(stream);
	if (why) {
		loop_unwatch(stream->anchor.fd);
		if (handle)
			peer_free_slot(peer, handle);
		share_set_ownership(&stream->share, OWNERSHIP_NONE, 0);
		return why;
	}
	stream->engagement = (struct stream_engagement){ .session = session,
							 { peer, handle, .transport = transport },
							 { .began = now, .active_at = now } };
	stream->used_at[TX] |= 1;
	stream->phase = PHASE_ENGAGED;
	/* Before the options are read: a call that changes one afterwards sees the flag. */
	stream->kernel_calls |= CALLS_ENGAGED;
	stream_read_options(stream);
	stream_notify(stream);
	stream_post(stream);
	return REASON_NONE;
}

static void address_link(struct stream *stream)
{
	if (stream->session.link->ops->address)
		stream->session.link->ops->address(stream->session.link, stream->attachment.handle,
						   stream->attachment.peer_handle);
}

void stream_accepted(struct stream *stream, uint64_t peer_handle)
{
	if (stream->attachment.peer_handle || !peer_handle)
		return;
	stream->attachment.peer_handle = peer_handle;
	address_link(stream);
	stream->timers.active_at = clock_now();
	stream->attachment.fingerprint = 0;

	uint32_t told = stream->session.epoch.done.flags;

	stream_step_with(stream, EVENT(GREETED));
	/* The peer promises nothing until it knows that we could answer. */
	if (stream_is_engaged(stream) && stream->session.epoch.done.flags == told)
		session_tell(&stream->session);
	stream_post(stream);
}

void stream_declined(struct stream *stream, unsigned reason)
{
	pooled_find_handle(stream);
	if (stream->attachment.header && !stream->attachment.peer_handle)
		stream_hand_back(stream, epoch_peers_reason(reason), URGENCY_GENTLE);
	if (!stream_is_engaged(stream) || stream->session.epoch.contact != CONTACT_OFFERED)
		return;
	stream->attachment.peer_handle = 0;
	stream_step_with(stream, EVENT(DECLINED, .reason = reason));
}

void stream_hear(struct stream *stream, const struct notice *notice)
{
	pooled_find_handle(stream);
	if (stream->deferred)
		stream_post(stream);
	if (!stream->attachment.peer_handle)
		return;
	if (stream->session.epoch.contact == CONTACT_OFFERED)
		stream->timers.active_at = clock_now();
	address_link(stream);
	session_record(&stream->session, EVENT(GREETED));
	if (stream->session.link->ops->fetch_notice) {
		stream_step(stream);
		return;
	}
	stream_post(stream);
	stream_step_with(stream, EVENT(NOTICE, .notice = notice));
}
