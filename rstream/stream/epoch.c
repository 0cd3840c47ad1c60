#include "rstream/stream/epoch.h"

#include <errno.h>
#include <linux/futex.h>

#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/bell.h"
#include "rstream/stream/offer.h"
#include "rstream/stream/spin.h"

/* With more than this in the anchor's queue, a full window might not fit behind it. */
enum { MOST_QUEUED_AT_START = 16 << 10 };

static const uint64_t BACKLOG_PATIENCE = 2 * SECOND, LONG_STAY = 5 * SECOND, WAKE_UP_TIME = 200 * MICROSECOND;

void epoch_wake_futex(_Atomic uint32_t *ticket)
{
	*ticket = 0;
	sys(futex, ticket, FUTEX_WAKE, INT32_MAX);
}

void epoch_ring(struct stream *stream)
{
	uint32_t bells = stream->shm.bells_due;

	stream->shm.bells_due = 0;
	spin_record.woke_peer |= bells & BELL_FUTEX;
	if (bells & ~BELL_FUTEX && stream->epoch.channel)
		bells_ring(stream->epoch.channel, bells, stream->epoch.peer_handle);
	if (bells & BELL_FUTEX)
		epoch_wake_futex(&stream->shm.rx->ticket);
}

enum reason epoch_peers_reason(unsigned reason)
{
	bool mutual = offer_blames_transport(reason) || reason == REASON_NO_TRANSPORT || reason == REASON_SLOW_READER ||
		      reason == REASON_IDLE || reason == REASON_CLOSED || reason == REASON_MEMORY ||
		      reason == REASON_VERSION || reason == REASON_UPGRADING;

	return mutual ? reason : REASON_PEER_LEFT;
}

void epoch_leave(struct stream *stream, enum reason reason, enum urgency urgency)
{
	struct epoch *epoch = &stream->epoch;

	if (!epoch->reason)
		epoch->reason = reason;
	if (urgency <= epoch->urgency)
		return;
	epoch->urgency = urgency;
	epoch->leaving_since = clock_now();
	epoch->tx_leaving = true;
}

static void distrust(struct stream *stream)
{
	stream->link->state = LINK_CORRUPT;
	stream->epoch.state.lost = stream->epoch.orphaned = true;
	stream->pin = stream->pin ?: REASON_PEER_BROKEN;
	epoch_leave(stream, REASON_PEER_BROKEN, URGENCY_GENTLE);
	epoch_abort(stream);
}

void epoch_save_error(struct stream *stream, long result)
{
	/* The kernel repeats EPIPE by itself. */
	if (result < 0 && result != -EAGAIN && result != -EPIPE && result != -ENOTCONN && !stream->error)
		stream->error = -result;
}

void epoch_abort(struct stream *stream)
{
	if (stream->epoch.aborted)
		return;
	stream->epoch.aborted = stream->epoch.state.lost = true;
	stream->error = ECONNRESET;
	anchor_abort(stream->fd, true);
}

/* On shared memory a notice lies on the board, where it needs no service thread; the message only draws attention. */
void epoch_tell(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct notice *mine = &epoch->state.mine;

	mine->reason = epoch->reason;
	epoch->told = mine->flags;
	if (stream_is_on_shm(stream)) {
		_Atomic uint64_t *board = stream->shm.tx->board;

		store_relaxed(&board[BOARD_REASON], mine->reason);
		store_relaxed(&board[BOARD_START], mine->start);
		store_relaxed(&board[BOARD_FROM], mine->from);
		store_relaxed(&board[BOARD_TO], mine->to);
		board[BOARD_FLAGS] = mine->flags;
	}
	if (!epoch->channel || !epoch->peer_handle)
		return;

	struct message message = { .type = MESSAGE_NOTICE, .to = epoch->peer_handle, .bytes = { 0 } };

	message.notice = *mine;
	channel_send(epoch->channel, &message);
}

static void read_board(struct stream *stream)
{
	_Atomic uint64_t *board = stream->shm.rx->board;
	struct notice notice = { .flags = board[BOARD_FLAGS] };

	if (notice.flags == stream->epoch.state.theirs.flags)
		return;
	notice.reason = load_relaxed(&board[BOARD_REASON]);
	notice.start = load_relaxed(&board[BOARD_START]);
	notice.from = load_relaxed(&board[BOARD_FROM]);
	notice.to = load_relaxed(&board[BOARD_TO]);
	if (!handback_hear(&stream->epoch.state, &notice, stream->link))
		stream->link->state = LINK_CORRUPT;
}

static void mark_hazard(struct stream *stream)
{
	kin_grip(&stream->kin, GRIP_HAZARD, 0);
}

static void observe_shm(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;

	read_board(stream);
	if (epoch->rx_done || !(stream->shm.rx_frozen || epoch->state.bounded || epoch->urgency))
		return;

	struct shm_bounds bounds = shm_freeze_rx(&stream->shm);

	/* The writer may have started since the look above. */
	read_board(stream);
	if (bounds.from != bounds.to)
		mark_hazard(stream);
	if (!handback_bound(&epoch->state, bounds.from, bounds.to, stream->link))
		stream->link->state = LINK_CORRUPT;
}

static void observe(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct link *link = stream->link;
	bool on_shm = stream_is_on_shm(stream);

	link->ops->refresh_rx(link);
	if (link->state == LINK_DOWN)
		epoch_leave(stream, link->failure ?: REASON_LINK_FAILED, URGENCY_GENTLE);
	if (on_shm && link->state == LINK_UP)
		observe_shm(stream);
	if (epoch_heard(stream, NOTICE_STOP | NOTICE_GONE) || (on_shm && stream->shm.tx_frozen && !epoch->tx_leaving)) {
		epoch_leave(stream, epoch_peers_reason(epoch->state.theirs.reason), URGENCY_GENTLE);
		if (on_shm && link->state == LINK_UP)
			observe_shm(stream);
	}
	if (link->state == LINK_CORRUPT)
		distrust(stream);
	if ((epoch->orphaned || epoch_heard(stream, NOTICE_GONE)) && !epoch->rx_done && !epoch->state.lost)
		handback_orphan(&epoch->state, on_shm && shm_claim_salvage(&stream->shm));
}

/* A start that holds stops the writer until the reader reads. A burst is spared that: its queue soon drains. */
static bool may_wait_for_shorter_queue(struct stream *stream, uint64_t written)
{
	struct epoch *epoch = &stream->epoch;

	epoch->crowded_at = epoch->crowded_at ?: written;
	return !stream->wait_until && written - epoch->crowded_at < LINK_WINDOW;
}

static void start_tx(struct stream *stream)
{
	struct notice *mine = &stream->epoch.state.mine;
	uint64_t queued;

	if (GATE_COUNT(stream->gate, TX) || !anchor_count_written(stream->fd, stream->connector, &mine->start, &queued))
		return;
	if (queued > MOST_QUEUED_AT_START && may_wait_for_shorter_queue(stream, mine->start))
		return;
	mine->flags |= NOTICE_STARTED | (queued > MOST_QUEUED_AT_START ? NOTICE_HOLDING : 0);

	const struct transport *transport = &settings.transports[stream->epoch.transport];

	if (stream->best_path == PATH_KERNEL) {
		if (atomic_exchange(&stream->counted, true))
			report_retract(stream->reason);
		report_stream(transport->path, REASON_NONE);
	}
	stream->best_path = transport->path;
	stream->row->transport = *transport;
	stream_explain(stream, stream->transport_reason);
	log_trace(&stream->search.tuple, "on %s from offset %lu", path_name(transport->path),
		  (unsigned long)mine->start);
}

static void upgrade(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct handback *state = &epoch->state;

	if (!epoch->greeted || epoch->urgency || stream->link->state != LINK_UP)
		return;
	if (!epoch_said(stream, NOTICE_READY) && !state->bounded && !GATE_COUNT(stream->gate, RX) &&
	    !owner_waits_on_anchor(stream) && anchor_count_read(stream->fd, &state->anchor_read))
		state->mine.flags |= NOTICE_READY;
	if (!epoch->tx_leaving && handback_may_start(state))
		start_tx(stream);
	if (handback_owes_arrival(state))
		state->mine.flags |= NOTICE_ARRIVED;
}

static void freeze_tx(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct notice *mine = &epoch->state.mine;
	struct link *link = stream->link;
	bool on_shm = stream_is_on_shm(stream);

	if (on_shm)
		shm_freeze_tx(&stream->shm);
	else
		link->ops->refresh_tx(link);
	mine->from = on_shm ? link->acked : handback_replay_from(&epoch->state, link);
	mine->to = link->written;

	bool residue = mine->from != mine->to;

	/* A dead reader on a fabric may have consumed any part of the residue, for an heir that reads on. */
	if (residue && !on_shm && epoch->orphaned && !epoch_heard(stream, NOTICE_STOP))
		epoch->state.lost = true;
	if (residue)
		mark_hazard(stream);
	if (link->state == LINK_CORRUPT)
		distrust(stream);
	/* The descriptor may have been closed past our sight, and be another file by now. */
	if (epoch->state.lost || (residue && anchor_inode(stream->fd) != stream->search.inode)) {
		mine->flags |= NOTICE_GONE;
		return;
	}
	mine->flags |= NOTICE_REPLAYING;
	epoch->replayed = !on_shm || shm_claim_replay(&stream->shm) ? mine->from : mine->to;
}

/* A killed reader's kernel sent a FIN, where with these bytes unread it would have sent a reset. */
static void notice_unread_at_death(struct stream *stream)
{
	if (stream->epoch.reason == REASON_PEER_DIED && anchor_poll(stream->fd) & POLLERR)
		stream->error = ECONNRESET;
}

static void replay(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct notice *mine = &epoch->state.mine;
	struct link *link = stream->link;

	for (size_t length; (length = mine->to + epoch->unpublished - epoch->replayed);) {
		const uint8_t *bytes = link_span(link, link->tx_ring, epoch->replayed - link->tx_origin, &length);
		long sent = anchor_replay(stream->fd, bytes, length);

		if (sent == -EAGAIN)
			return;
		if (sent < 0) {
			epoch_save_error(stream, sent);
			mine->flags |= NOTICE_GONE;
			return;
		}
		epoch->replayed += sent;
	}
	mine->flags |= NOTICE_REPLAYED;
	if (mine->from != mine->to)
		notice_unread_at_death(stream);
}

static bool is_tx_done(const struct stream *stream)
{
	return epoch_said(stream, NOTICE_REPLAYED | NOTICE_GONE);
}

static void hand_back_tx(struct stream *stream)
{
	if (!stream->epoch.tx_leaving || is_tx_done(stream))
		return;
	if (!epoch_said(stream, NOTICE_REPLAYING))
		freeze_tx(stream);
	if (!is_tx_done(stream))
		replay(stream);
}

static void discard_overlap(struct stream *stream)
{
	struct handback *state = &stream->epoch.state;

	/* Until the writer has claimed its replay, what the anchor brings may be from the heir of a dead one. */
	if (!epoch_heard(stream, NOTICE_REPLAYING) || stream->epoch.aborted)
		return;
	for (uint64_t overlap; (overlap = handback_overlap(state, stream->link));) {
		long taken = sys(recvfrom, stream->fd, NULL, overlap, MSG_TRUNC | MSG_DONTWAIT, NULL, NULL);

		if (taken == -EAGAIN)
			return;
		/* An anchor that has ended repeats nothing more. */
		epoch_save_error(stream, taken);
		state->anchor_read += taken > 0 ? (uint64_t)taken : overlap;
	}
}

static bool residue_has_landed(const struct stream *stream)
{
	const struct handback *state = &stream->epoch.state;

	return state->anchor_read + anchor_unread(stream->fd) >= state->theirs.start + (state->to - state->from);
}

/* A writer whose replay waits for us to read cannot finish while we wait for it. */
static bool waits_on_backlog(const struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;

	return epoch->urgency >= URGENCY_QUIET && !epoch->state.lost && epoch_heard(stream, NOTICE_REPLAYING) &&
	       !handback_overlap(&epoch->state, stream->link) && clock_now() - epoch->leaving_since > BACKLOG_PATIENCE;
}

static void hand_back_rx(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	struct handback *state = &epoch->state;

	if (epoch->urgency && !epoch_said(stream, NOTICE_STOP)) {
		state->mine.flags |= NOTICE_STOP;
		state->mine.consumed = stream->link->consumed;
	}
	if (epoch->rx_done || (!epoch->urgency && !state->bounded))
		return;
	discard_overlap(stream);
	if (handback_anchor_suffices(state, stream->link))
		epoch->rx_done =
			!link_unread(stream->link) || epoch->urgency >= URGENCY_QUIET || residue_has_landed(stream);
	else
		epoch->rx_done = waits_on_backlog(stream);
}

static void apply_shutdowns(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool rx = epoch->pending_shutdown & 1 << RX && (epoch->rx_done || !stream->link);
	bool tx = epoch->pending_shutdown & 1 << TX && is_tx_done(stream);

	/* An end of stream after lost bytes would be a lie. */
	if (tx && epoch->state.lost)
		epoch_abort(stream);
	if (rx || tx)
		sys(shutdown, stream->fd, rx && tx ? SHUT_RDWR : rx ? SHUT_RD : SHUT_WR);
	epoch->pending_shutdown &= ~(rx << RX | tx << TX);
}

static void choose_routes(struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	const struct handback *state = &epoch->state;
	enum route steady = stream_is_on_shm(stream) ? ROUTE_SHM : ROUTE_FABRIC, rx = ROUTE_CAREFUL, tx = ROUTE_CAREFUL;

	if (!state->lost && !stream->error) {
		if (epoch->rx_done || !epoch_said(stream, NOTICE_READY))
			rx = ROUTE_KERNEL;
		else if (!state->bounded && !epoch->urgency && epoch_heard(stream, NOTICE_STARTED) &&
			 state->anchor_read == state->theirs.start)
			rx = steady;
		if (is_tx_done(stream) || !epoch_said(stream, NOTICE_STARTED))
			tx = ROUTE_KERNEL;
		else if (handback_may_publish(state))
			tx = steady;
	}
	if (rx == steady && !stream_is_steady(stream, RX))
		anchor_acknowledge(stream->fd);
	store_relaxed(&stream->route[RX], rx);
	store_relaxed(&stream->route[TX], tx);
}

void epoch_report(struct stream *stream)
{
	if (stream->link && report_wanted()) {
		uint64_t traffic = stream->link->written + stream->link->consumed;

		report_bytes(settings.transports[stream->epoch.transport].path, traffic - stream->reported);
		stream->reported = traffic;
	}
}

static void leave_channel(struct stream *stream)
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
	epoch_report(stream);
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

static void release(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	enum reason reason = final_reason(stream);
	bool next_transport = offer_blames_transport(reason);

	if (stream->enrolled)
		loop_unwatch(stream->fd);
	leave_channel(stream);
	leave_link(stream);
	apply_shutdowns(stream);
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

void epoch_abandon(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool unread = stream->link && link_unread(stream->link) && !epoch->rx_done;
	bool may_be_read_on = !epoch->closing || stream->kin.cell;

	if (!is_tx_done(stream) || (may_be_read_on && (epoch->state.lost || stream->error || !epoch->rx_done)))
		anchor_abort(stream->fd, false);
	else if (unread || epoch->state.lost)
		anchor_reset_on_close(stream->fd);
	epoch->pending_shutdown = 0;
	release(stream);
}

/* What an urgent hand-back does with a stream that the anchor alone cannot serve. */
static void settle_remains(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool stuck = epoch->state.lost || epoch->state.salvaging || epoch->rx_done;

	if (!stuck || !is_tx_done(stream))
		return;
	if (epoch->urgency == URGENCY_FORCED) {
		epoch_abandon(stream);
		return;
	}
	if (epoch->state.lost)
		epoch_abort(stream);
	if (!epoch->state.salvaging || epoch->rx_done)
		leave_link(stream);
	leave_channel(stream);
}

static uint64_t fingerprint(const struct stream *stream)
{
	const struct handback *state = &stream->epoch.state;

	return state->mine.flags | state->theirs.flags << 8 | stream->route[RX] << 16 | stream->route[TX] << 18 |
	       state->bounded << 20 | state->lost << 21 | state->salvaging << 22 | stream->epoch.urgency << 23;
}

void epoch_step(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;

	if (!stream_is_engaged(stream))
		return;
	/* A vfork child has other descriptors than the stream knows of. */
	if (guard.vforked && stream->enrolled) {
		stream_post(stream);
		return;
	}
	if (stream->link) {
		observe(stream);
		upgrade(stream);
		hand_back_tx(stream);
		hand_back_rx(stream);
		if (epoch->told != epoch->state.mine.flags)
			epoch_tell(stream);
		apply_shutdowns(stream);
	}
	if (is_tx_done(stream) && (epoch->rx_done || epoch->aborted) && !stream->error) {
		release(stream);
		return;
	}
	if (epoch->urgency >= URGENCY_QUIET)
		settle_remains(stream);
	if (!stream_is_engaged(stream))
		return;
	choose_routes(stream);
	if (epoch->fingerprint != fingerprint(stream)) {
		epoch->fingerprint = fingerprint(stream);
		stream_notify(stream);
		if (epoch->urgency)
			stream_post(stream);
	}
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

void epoch_close(struct stream *stream)
{
	struct epoch *epoch = &stream->epoch;
	bool shared = stream->kin.cell, resets = !shared && anchor_resets_on_close(stream->fd);

	let_reader_finish(stream);
	epoch->closing = true;
	epoch_leave(stream, REASON_CLOSED, URGENCY_GENTLE);
	epoch_step(stream);
	if (!stream_is_engaged(stream))
		return;
	/* With no heir, unread bytes mean a reset; and having read none, we cannot be sent any twice. */
	if (!shared && stream->link &&
	    (resets || link_unread(stream->link) || (is_tx_done(stream) && !stream->link->consumed))) {
		epoch_abandon(stream);
		return;
	}
	if (!shared)
		epoch->pending_shutdown |= 1 << TX;
	epoch_leave(stream, REASON_CLOSED, URGENCY_FORCED);
	epoch_step(stream);
}

enum reason epoch_begin(struct stream *stream, struct channel *channel, struct link *link, unsigned transport)
{
	struct epoch *epoch = &stream->epoch;

	/* shutdown(SHUT_RD) leaves the connection established, and may have been a relative's. */
	if (anchor_inode(stream->fd) != stream->search.inode || anchor_poll(stream->fd) & POLLRDHUP)
		return stream->pin = REASON_CLOSED;
	if (anchor_has_rare_option(stream->fd))
		return stream->pin = REASON_FEATURE;
	if (!kin_grip(&stream->kin, link == &stream->shm.link ? GRIP_LINK : GRIP_HAZARD, channel->who.pid))
		return REASON_SHARED;

	*epoch = (struct epoch){ .handle = channel_seat(channel, stream), .transport = transport };
	enum reason why = !epoch->handle || loop_watch(stream->fd, ANCHOR_EVENTS, &stream->source)
				  ? REASON_DESCRIPTORS
				  : owner_engage(stream);

	if (why) {
		loop_unwatch(stream->fd);
		if (epoch->handle)
			channel_unseat(channel, epoch->handle);
		kin_grip(&stream->kin, GRIP_NONE, 0);
		return why;
	}
	epoch->channel = channel;
	epoch->began = epoch->active_at = clock_now();
	stream->link = link;
	stream->reported = 0;
	stream->phase = PHASE_ENGAGED;
	/* Before the options are read: a call that changes one afterwards sees the flag. */
	stream->gate |= GATE_ENGAGED;
	stream_read_options(stream);
	stream_notify(stream);
	stream_post(stream);
	return REASON_NONE;
}

void epoch_accepted(struct stream *stream, uint64_t peer_handle)
{
	struct epoch *epoch = &stream->epoch;

	if (epoch->peer_handle || !peer_handle)
		return;
	epoch->peer_handle = peer_handle;
	epoch->greeted = true;
	epoch->active_at = clock_now();
	epoch_step(stream);
	/* The peer promises nothing until it knows that we could answer. */
	if (stream_is_engaged(stream) && !epoch->told)
		epoch_tell(stream);
	stream_post(stream);
}

void epoch_declined(struct stream *stream, unsigned reason)
{
	if (stream->epoch.greeted || !stream->link)
		return;
	stream->epoch.peer_handle = 0;
	epoch_leave(stream, epoch_peers_reason(reason), URGENCY_GENTLE);
	epoch_step(stream);
}

void epoch_hear(struct stream *stream, const struct notice *notice)
{
	struct epoch *epoch = &stream->epoch;

	if (!stream->link || !epoch->peer_handle)
		return;
	if (!epoch->greeted)
		epoch->active_at = clock_now();
	epoch->greeted = true;
	if (!stream_is_on_shm(stream)) {
		stream->link->ops->refresh_rx(stream->link);
		if (!handback_hear(&epoch->state, notice, stream->link))
			stream->link->state = LINK_CORRUPT;
		stream_post(stream);
	}
	epoch_step(stream);
}

void epoch_orphan(struct stream *stream, enum reason reason)
{
	stream->epoch.orphaned = true;
	epoch_leave(stream, reason, URGENCY_GENTLE);
	epoch_step(stream);
}

void epoch_peer_died(struct stream *stream)
{
	/* Its last notice may say that it left in good order. */
	epoch_step(stream);
	if (stream_is_engaged(stream)) {
		if (stream->epoch.reason == REASON_LINK_FAILED)
			stream->epoch.reason = REASON_NONE;
		epoch_orphan(stream, REASON_PEER_DIED);
	}
	if (stream_is_engaged(stream))
		leave_channel(stream);
}
