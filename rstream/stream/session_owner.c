/* What a stream does for its session. */
#include "rstream/base/log.h"
#include "rstream/holders/keeper.h"
#include "rstream/stream/pooled.h"
#include "rstream/stream/status_table.h"
#include "rstream/stream/timers.h"
#include "rstream/stream/usage.h"

static struct stream *stream_of(struct session *session)
{
	return container_of(session, struct stream, session);
}

static bool is_in_kernel(struct session *session, enum direction direction)
{
	return CALLS_IN_KERNEL(stream_of(session)->kernel_calls, direction);
}

/* A start that holds stops the writer until the reader reads. A burst is spared that: its queue soon drains. */
static bool may_wait_for_shorter_queue(struct stream *stream, uint64_t written)
{
	struct attachment *attachment = &stream->attachment;

	attachment->crowded_at = attachment->crowded_at ?: written;
	return !stream->retry.wait_until && written - attachment->crowded_at < LINK_WINDOW;
}

static void announce_start(struct stream *stream, uint64_t offset)
{
	const struct transport *transport = &settings.transports[stream->attachment.transport];
	enum reason passed_over = stream->retry.transport_reason;

	if (stream->policy.best_path == PATH_KERNEL) {
		if (atomic_exchange(&stream->policy.counted, true))
			report_retract(stream->policy.reason);
		report_stream(transport->path, REASON_NONE);
	}
	stream->policy.best_path = transport->path;
	status_table_enter(stream->row, transport);
	if (!stream->attachment.announced)
		totals_count_upgrade(stream_totals_slot(stream), transport->path);
	stream->attachment.announced = true;
	/* Most hosts have no RDMA device, and nothing is wrong with them. */
	stream_explain(stream, passed_over == REASON_NO_PROVIDER ? REASON_NONE : passed_over);
	log_trace(&stream->anchor.tuple, "on %s from offset %lu", path_name(transport->path), (unsigned long)offset);
}

static bool may_start(struct session *session, enum direction direction, uint64_t offset, bool crowded)
{
	struct stream *stream = stream_of(session);

	if ((direction == RX && stream_owner.waits_on_anchor(stream)) || !audit_start(stream, direction, offset) ||
	    (crowded && may_wait_for_shorter_queue(stream, offset)))
		return false;
	if (direction == TX)
		announce_start(stream, offset);
	return true;
}

/* After its link has failed, a writer waits a while for the reader's notice before it replays. */
static bool awaits_reader(struct stream *stream)
{
	if (stream->session.link->state != LINK_DOWN || stream->session.epoch.contact == CONTACT_LOST ||
	    stream->anchor.user_timeout)
		return false;

	uint64_t now = clock_now(), since = stream->timers.link_down_since = stream->timers.link_down_since ?: now;

	/* A reader that needs an exact replay keeps its anchor silent. */
	return now < since + READER_PATIENCE && anchor_contact(stream->anchor.fd).silence >= now - since;
}

/*
 * A replay that nobody needs yet does harm. On a cut anchor it keeps the program's keep-alive from running. A dead
 * peer's kernel answers it with a reset, and drops the bytes and the FIN that it has still to deliver. In a partition
 * the reader may be asking for an exact replay, and has to reset the stream if it gets another.
 */
static bool defers_replay(struct session *session)
{
	struct stream *stream = stream_of(session);
	const struct epoch *epoch = &session->epoch;
	const struct link *link = session->link;
	bool cut = epoch->reason == REASON_CUT && (link->state == LINK_UP || link->acked == link->written);
	/* A firewall can end the channel too. How the link ends tells which it was. */
	bool dead = link->state == LINK_UP ? link->kernel_queues && epoch->contact == CONTACT_LOST
					   : link->failure == REASON_PEER_DIED;

	return !epoch->shared_offsets && (cut || dead || awaits_reader(stream)) && epoch->urgency == URGENCY_GENTLE &&
	       !epoch->shutdowns_asked && !(epoch->theirs.flags & NOTICE_STOP) && !stream->attachment.write_waits &&
	       !(anchor_poll(stream->anchor.fd) & POLLRDHUP);
}

static bool has_news(struct session *session)
{
	struct stream *stream = stream_of(session);
	bool has = stream->attachment.peer && peer_has_news(stream->attachment.peer);

	if (has)
		stream_post(stream);
	return has;
}

/* A notice that lies in the link needs no service thread; the message then only draws attention. */
static void tell(struct session *session)
{
	struct stream *stream = stream_of(session);
	struct attachment *attachment = &stream->attachment;
	struct message message = { .type = MESSAGE_NOTICE, .to = attachment->peer_handle, .bytes = { 0 } };

	check_held(&stream->lock);
	message.notice = stream->session.epoch.mine;
	if (pooled_tell(stream) || !attachment->peer || !attachment->peer_handle)
		return;
	/* A write that follows our start must outlive the process, and so must the news of that start. */
	bool starting = stream->session.link->durable &&
			message.notice.flags & ~stream->session.epoch.done.flags & NOTICE_STARTED;

	if (starting || stream->session.epoch.urgency || epoch_is_shut(&stream->session.epoch, TX))
		peer_send(attachment->peer, &message);
	else
		peer_send_soon(attachment->peer, &message);
}

static void publish_ownership(struct session *session, enum ownership ownership)
{
	struct stream *stream = stream_of(session);

	share_set_ownership(&stream->share, ownership, stream->share.peer);
	share_catch_up(&stream->share, stream->anchor.fd);
}

static bool keep(struct session *session)
{
	return keeper_add(session, stream_of(session)->attachment.peer);
}

static void detach(struct session *session)
{
	stream_leave_peer(stream_of(session));
}

static void link_carried(struct session *session, enum direction direction, size_t bytes)
{
	usage_note_piece(stream_of(session), direction, bytes);
}

static void anchor_carried(struct session *session, enum direction direction, size_t bytes, bool for_program)
{
	audit_count(&stream_of(session)->audit, direction, bytes);
	if (for_program)
		stream_warm(stream_of(session), bytes);
}

const struct session_owner stream_as_session_owner = {
	is_in_kernel,	   may_start, defers_replay, has_news,	   tell,
	publish_ownership, keep,      detach,	     link_carried, anchor_carried,
};
