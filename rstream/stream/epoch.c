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
#include "rstream/stream/release.h"
#include "rstream/stream/replay.h"
#include "rstream/stream/spin.h"

/* With more than this in the anchor's queue, a full window might not fit behind it. */
enum { MOST_QUEUED_AT_START = 16 << 10 };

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

void epoch_distrust(struct stream *stream)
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
		epoch_mark_hazard(stream);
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
		epoch_distrust(stream);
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
		if (epoch_is_tx_done(stream) || !epoch_said(stream, NOTICE_STARTED))
			tx = ROUTE_KERNEL;
		else if (handback_may_publish(state))
			tx = steady;
	}
	if (rx == steady && !stream_is_steady(stream, RX))
		anchor_acknowledge(stream->fd);
	store_relaxed(&stream->route[RX], rx);
	store_relaxed(&stream->route[TX], tx);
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
		replay_send(stream);
		replay_receive(stream);
		if (epoch->told != epoch->state.mine.flags)
			epoch_tell(stream);
		release_shutdowns(stream);
	}
	if (epoch_is_tx_done(stream) && (epoch->rx_done || epoch->aborted) && !stream->error) {
		release_stream(stream);
		return;
	}
	if (epoch->urgency >= URGENCY_QUIET)
		release_remains(stream);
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
		release_channel(stream);
}
