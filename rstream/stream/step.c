#include "rstream/stream/step.h"

#include "rstream/base/guard.h"
#include "rstream/link/transport.h"
#include "rstream/stream/attachment.h"
#include "rstream/stream/claim.h"
#include "rstream/stream/governing.h"
#include "rstream/stream/keeper.h"
#include "rstream/stream/status_table.h"
#include "rstream/wait/service.h"

static const uint64_t LONG_STAY = 5 * SECOND;

static void leave_link(struct stream *stream)
{
	const struct epoch *epoch = &stream->session.epoch;
	struct link *link = stream->session.link;
	struct link_view view = link_view(link);

	stream_report(stream);
	stream->bytes.link[TX] += epoch_sent_apart(epoch);
	stream->bytes.link[RX] += epoch_received_apart(epoch, &view);
	stream_notify(stream); /* while the futex in the link's memory is still there */
	shortcut_leave_link(stream);
	stream->session.link = NULL;
	status_table_leave(stream->row, settings.transports[stream->attachment.transport].path,
			   epoch_final_reason(epoch));
	transport_close(link);
}

static void end(struct stream *stream)
{
	enum reason reason = epoch_final_reason(&stream->session.epoch);
	bool next_transport = epoch_blames_transport(reason);

	if (stream->enrolled && !stream->unwatched)
		loop_unwatch(stream->anchor.fd);
	stream->unread.wanted = false;
	lease_end_probe(stream);
	governing_conclude(stream, reason);
	stream_leave_peer(stream);
	leave_link(stream);
	store_relaxed(&stream->route[RX], ROUTE_KERNEL);
	store_relaxed(&stream->route[TX], ROUTE_KERNEL);
	stream->phase = PHASE_COLD;
	stream_owner.disengage(stream);
	share_set_ownership(&stream->share, OWNERSHIP_NONE, 0);
	claim_catch_up(stream);
	if (next_transport) {
		stream->policy.failed_transports |= 1U << stream->attachment.transport;
		stream->policy.transport_reason = reason;
	}
	if (reason == REASON_IDLE || reason == REASON_UPGRADING || (CHECKED_BUILD && settings.test_churn))
		shortcut_renew(stream);
	if ((next_transport || reason == REASON_UPGRADING) && !stream->policy.pin && stream->enrolled) {
		stream->phase = PHASE_SEEKING;
		stream->kernel_calls &= ~CALLS_ENGAGED;
		stream_explain(stream, reason);
		stream_notify(stream);
	} else {
		if (clock_now() - stream->timers.began > LONG_STAY)
			stream->policy.failures = 0;
		stream_rest(stream, reason);
	}
	stream->session.epoch.urgency = URGENCY_NONE;
}

static uint64_t fingerprint(const struct stream *stream)
{
	const struct epoch *epoch = &stream->session.epoch;
	const uint8_t parts[] = { (uint8_t)epoch->theirs.flags,
				  epoch->tx,
				  epoch->rx,
				  epoch->fate,
				  epoch->urgency,
				  epoch->escape,
				  epoch->error != 0,
				  epoch->done.detached };
	uint64_t all = 0;

	for (size_t i = 0; i < ARRAY_LENGTH(parts); i++)
		all = all << 8 | parts[i];
	return all;
}

/* Shows the program's calls, and those that wait, where the epoch stands. */
static void show_state(struct stream *stream)
{
	enum route rx = session_route(&stream->session, RX);

	if (rx == ROUTE_LINK && !stream_is_steady(stream, RX))
		anchor_acknowledge(stream->anchor.fd);
	store_relaxed(&stream->route[RX], rx);
	store_relaxed(&stream->route[TX], session_route(&stream->session, TX));
	if (stream->attachment.fingerprint == fingerprint(stream))
		return;
	stream->attachment.fingerprint = fingerprint(stream);
	stream_notify(stream);
	if (stream->session.epoch.urgency)
		stream_post(stream);
}

void stream_step(struct stream *stream)
{
	struct session *session = &stream->session;

	check_held(&stream->lock);
	if (!stream_is_engaged(stream))
		return;
	/* A vfork child has other descriptors than the stream knows of. */
	if (guard.vforked && stream->enrolled) {
		stream_post(stream);
		return;
	}

	bool retrying = session->replay_refused;
	struct session_step step = session_begin_step(session);
	enum epoch_action last;

	if (session->epoch.theirs.flags)
		shortcut_find_handle(stream);
	do
		last = session_act(session, &step);
	while (last < ACTION_END);
	if (session->saw_unseen_call)
		stream->policy.pin = stream->policy.pin ?: REASON_INLINE;
	if (session->replay_refused && !retrying)
		stream_post(stream);
	if (last == ACTION_END)
		end(stream);
	else
		show_state(stream);
}

void stream_step_with(struct stream *stream, struct epoch_event event)
{
	if (!stream_is_engaged(stream))
		return;
	session_look(&stream->session);
	session_record(&stream->session, event);
	stream_step(stream);
}

/* The service thread may be late with that news. On shared memory the link has all that the peer has said. */
static bool has_died_unnoticed(const struct stream *stream)
{
	return stream_is_engaged(stream) && stream->session.epoch.shared_offsets &&
	       stream->session.epoch.contact == CONTACT_GREETED && stream->attachment.peer &&
	       peer_has_hung_up(stream->attachment.peer);
}

void stream_stop_waiting(struct stream *stream, struct epoch_event event)
{
	if (!guard.vforked && has_died_unnoticed(stream))
		stream_peer_died(stream);
	stream_step(stream);
	if (!stream_is_engaged(stream))
		return;
	session_tell_all(&stream->session);
	event.delivered = stream->attachment.peer && peer_will_hear(stream->attachment.peer);
	stream_step_with(stream, event);
	/* When all streams are given up, one keeper follows for those that stay open. */
	if (event.kind == EVENT_ABANDON && (stream->closed || !service_is_abandoning() || !loop_is_this_thread()))
		keeper_start();
}
