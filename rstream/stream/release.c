#include "rstream/stream/release.h"

#include "rstream/base/clock.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/channel.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/offer.h"
#include "rstream/stream/replay.h"

static const uint64_t LONG_STAY = 5 * SECOND, WAKE_UP_TIME = 200 * MICROSECOND;

void release_shutdowns(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool rx = epoch->pending_shutdown & 1 << RX && (epoch->rx_done || !stream->link);
	bool tx = epoch->pending_shutdown & 1 << TX && epoch_is_tx_done(stream);

	/* An end of stream after lost bytes would be a lie. */
	if (tx && epoch->state.lost)
		epoch_abort(stream);
	if (rx || tx)
		sys(shutdown, stream->fd, rx && tx ? SHUT_RDWR : rx ? SHUT_RD : SHUT_WR);
	epoch->pending_shutdown &= ~((rx ? 1U << RX : 0) | (tx ? 1U << TX : 0));
}

void release_report(struct stream *stream)
{
	if (stream->link && report_wanted()) {
		uint64_t traffic = stream->link->written + stream->link->consumed;

		report_bytes(settings.transports[stream->epoch.transport].path, traffic - stream->reported);
		stream->reported = traffic;
	}
}

void release_channel(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;

	if (!epoch->channel)
		return;
	channel_unseat(epoch->channel, epoch->handle);
	epoch->channel = NULL;
	stream_notify(stream);
	stream_post(stream);
}

static void leave_link(struct stream *stream)
{
	struct link *link = stream->link;

	if (!link)
		return;
	release_report(stream);
	stream_notify(stream); /* while the futex in the link's memory is still there */
	stream->link = NULL;
	stream->row->transport = (struct transport){ 0 };
	offer_free_link(stream, link);
}

static enum reason final_reason(const struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	enum reason theirs = epoch_peers_reason(epoch->state.theirs.reason);

	/* The link shows that the peer has left before its notice says why. */
	if ((epoch->reason == REASON_LINK_FAILED || epoch->reason == REASON_PEER_LEFT) && epoch->state.theirs.reason)
		return theirs;
	return epoch->reason ?: REASON_CLOSED;
}

void release_stream(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	enum reason reason = final_reason(stream);
	bool next_transport = offer_blames_transport(reason);

	if (stream->enrolled)
		loop_unwatch(stream->fd);
	release_channel(stream);
	leave_link(stream);
	release_shutdowns(stream);
	store_relaxed(&stream->route[RX], ROUTE_KERNEL);
	store_relaxed(&stream->route[TX], ROUTE_KERNEL);
	stream->error = 0;
	stream->phase = PHASE_COLD;
	owner_disengage(stream);
	kin_grip(&stream->kin, GRIP_NONE, 0);
	if (next_transport) {
		stream->failed_transports |= 1U << epoch->transport;
		stream->transport_reason = reason;
	}
	if ((next_transport || reason == REASON_UPGRADING) && !stream->pin && stream->enrolled) {
		stream->phase = PHASE_SEEKING;
		stream->gate &= ~GATE_ENGAGED;
		stream_explain(stream, reason);
		stream_notify(stream);
	} else {
		if (clock_now() - epoch->began > LONG_STAY)
			stream->failures = 0;
		stream_rest(stream, reason);
	}
	epoch->urgency = URGENCY_NONE;
}

void release_by_force(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool unread = stream->link && link_unread(stream->link) && !epoch->rx_done;
	bool may_be_read_on = !epoch->closing || stream->kin.cell;

	if (!epoch_is_tx_done(stream) || (may_be_read_on && (epoch->state.lost || stream->error || !epoch->rx_done)))
		anchor_abort(stream->fd, false);
	else if (unread || epoch->state.lost)
		anchor_reset_on_close(stream->fd);
	epoch->pending_shutdown = 0;
	release_stream(stream);
}

void release_remains(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool stuck = epoch->state.lost || epoch->state.salvaging || epoch->rx_done;

	if (!stuck || !epoch_is_tx_done(stream))
		return;
	if (epoch->urgency == URGENCY_FORCED) {
		release_by_force(stream);
		return;
	}
	if (epoch->state.lost)
		epoch_abort(stream);
	if (!epoch->state.salvaging || epoch->rx_done)
		leave_link(stream);
	release_channel(stream);
}

/* The reader is likely to be just about to take our last bytes from the link, which is cheaper than a replay. */
static void let_reader_finish(struct stream *stream)
{
	static _Atomic uint64_t resume_at; /* so that closing many slow streams stays quick */
	struct link *link = stream->link;
	uint64_t now = clock_now();

	if (stream->route[TX] != ROUTE_SHM || now < resume_at)
		return;
	for (shm_refresh_tx(link); link->acked != link->written; shm_refresh_tx(link)) {
		if (!clock_left(now + WAKE_UP_TIME)) {
			resume_at = now + 50 * WAKE_UP_TIME;
			return;
		}
		sys(sched_yield);
	}
}

/*
 * The reset goes ahead of our notice. Otherwise it would race with the peer's replay, whose send would take the error
 * off the peer's anchor.
 */
static void reset_early(struct stream *stream, bool resets)
{
	stream->link->ops->refresh_rx(stream->link);
	if (!resets && (!link_unread(stream->link) || stream->epoch.rx_done))
		return;
	replay_send(stream);
	if (anchor_inode(stream->fd) == stream->search.inode)
		anchor_abort(stream->fd, false);
}

void release_for_close(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool shared = stream->kin.cell, resets = !shared && anchor_resets_on_close(stream->fd);

	let_reader_finish(stream);
	epoch->closing = true;
	epoch_leave(stream, REASON_CLOSED, URGENCY_GENTLE);
	if (!shared && stream->link)
		reset_early(stream, resets);
	epoch_step(stream);
	if (!stream_is_engaged(stream))
		return;
	/* With no heir, unread bytes mean a reset; and having read none, we cannot be sent any twice. */
	if (!shared && stream->link &&
	    (resets || link_unread(stream->link) || (epoch_is_tx_done(stream) && !stream->link->consumed))) {
		release_by_force(stream);
		return;
	}
	if (!shared)
		epoch->pending_shutdown |= 1 << TX;
	epoch_leave(stream, REASON_CLOSED, URGENCY_FORCED);
	epoch_step(stream);
}
