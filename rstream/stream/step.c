#include "rstream/stream/step.h"

#include "rstream/base/guard.h"
#include "rstream/holders/keeper.h"
#include "rstream/link/transport.h"
#include "rstream/peer/remote/route.h"
#include "rstream/stream/governing.h"
#include "rstream/stream/pooled.h"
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
	pooled_leave_link(stream);
	stream->session.link = NULL;
	status_table_leave(stream->row, stream_path(stream), epoch_final_reason(epoch));
	if (stream->attachment.announced)
		totals_count_handback(stream_totals_slot(stream), epoch_final_reason(epoch));
	transport_close(link);
}

static void end(struct stream *stream)
{
	enum reason reason = epoch_final_reason(&stream->session.epoch);
	bool next_transport = epoch_blames_transport(reason);

	if (stream->serviced && !stream->deferred)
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
	share_catch_up(&stream->share, stream->anchor.fd);
	if (next_transport) {
		stream->retry.failed_transports |= 1U << stream->attachment.transport;
		stream->retry.transport_reason = reason;
	} else if (stream->retry.failed_transports) {
		/* Whether that one is worth another try is up to rstream/upgrade/fallback.h. */
		stream->retry.failed_transports &= ~settings_transports_on(PATH_HARDWARE);
		if (!stream->retry.failed_transports)
			stream->retry.transport_reason = REASON_NONE;
	}
	if (reason == REASON_IDLE || reason == REASON_UPGRADING || (CHECKED_BUILD && settings.test_churn))
		pooled_renew(stream);
	if ((next_transport || reason == REASON_UPGRADING) && !stream->policy.pin && stream->serviced) {
		stream->phase = PHASE_SEEKING;
		stream->kernel_calls &= ~CALLS_ENGAGED;
		stream_explain(stream, reason);
		stream_notify(stream);
	} else {
		if (clock_now() - stream->timers.began > LONG_STAY)
			stream->retry.failures = 0;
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
	if (guard.vforked && stream->serviced) {
		stream_post(stream);
		return;
	}

	bool retrying = session->replay_refused;
	struct session_step step = session_begin_step(session);
	enum epoch_action last;

	if (session->epoch.theirs.flags)
		pooled_find_handle(stream);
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

void stream_hand_back(struct stream *stream, enum reason reason, enum urgency urgency)
{
	check_held(&stream->lock);
	pooled_withdraw(stream, reason);
	if (stream->phase == PHASE_SEEKING)
		stream_rest(stream, reason);
	if (!stream_is_engaged(stream))
		return;
	if (urgency == URGENCY_FORCED && !stream->timers.forced_since)
		stream->timers.forced_since = clock_now();
	stream_step_with(stream, EVENT(LEAVE, .reason = reason, .urgency = urgency));
}

void stream_peer_died(struct stream *stream)
{
	if (stream_is_engaged(stream) && stream->session.link->ops->take_staged)
		stream->session.link->ops->take_staged(stream->session.link);
	/* Its last notice may say that it left in good order. */
	stream_step(stream);
	stream_step_with(stream, EVENT(PEER_GONE, .reason = REASON_PEER_DIED));
	if (stream_is_engaged(stream))
		stream_leave_peer(stream);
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

void stream_check_route(struct stream *stream)
{
	const struct peer *peer = stream_is_engaged(stream) ? stream->attachment.peer : NULL;

	if (peer && peer_is_remote(peer) &&
	    route_check_side(stream->anchor.fd, &stream->anchor.tuple, stream->anchor.connector, 0))
		stream_hand_back(stream, REASON_ROUTE, URGENCY_FORCED);
}

/* The error of lost bytes is kept for the reader; the anchor has its own. */
int stream_take_error(struct stream *stream)
{
	stream_step(stream);
	stream_step_with(stream, EVENT(RAN_INTO_BREAK));

	int error = stream->session.epoch.error;

	if (!stream_is_engaged(stream) || !error || epoch_is_broken(&stream->session.epoch))
		return 0;
	stream_step_with(stream, EVENT(ERROR_TAKEN));
	return error;
}

static void step_if_same(struct stream *stream, uint64_t kernel_calls)
{
	lock(&stream->lock);
	if (stream_is_same_socket(stream, kernel_calls))
		stream_step(stream);
	stream_unlock(stream);
}

void stream_leave_kernel(struct stream *stream, enum direction direction, uint64_t ticket, long bytes)
{
	uint64_t kernel_calls = load_relaxed(&stream->kernel_calls);

	if (bytes > 0 && (kernel_calls ^ ticket) < CALLS_GENERATION)
		audit_count(&stream->audit, direction, bytes);
	do
		if ((kernel_calls ^ ticket) >= CALLS_GENERATION)
			return;
	while (!atomic_compare_exchange_weak(&stream->kernel_calls, &kernel_calls,
					     kernel_calls - CALLS_ONE(direction)));

	if (unlikely(kernel_calls & CALLS_ENGAGED) && CALLS_IN_KERNEL(kernel_calls, direction) == 1)
		PROCESS_GUARDED(step_if_same(stream, kernel_calls));
	if (bytes > 0 && stream_warm(stream, bytes))
		stream_upgrader.warmed(stream, kernel_calls);
}
