#include "rstream/stream/transfer.h"

#include <errno.h>

#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/stream/ready.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/progress.h"

static bool is_content(const struct transfer *transfer)
{
	return transfer->done && transfer->direction == RX && !(transfer->flags & MSG_WAITALL);
}

static int starve(struct stream *stream)
{
	timers_starved(stream);
	/* An edge-triggered watch must now look out for room. */
	store_release(&stream->sequence, stream->sequence + 1);
	stream_owner.notify(stream);
	return -EAGAIN;
}

static bool makes_room(struct stream *stream, struct transfer *transfer)
{
	struct overflow_write write = { transfer->done, transfer_left(transfer), &transfer->deadline,
					transfer->watched };

	return !transfer_may_wait(stream, transfer) && overflow_make_room(stream, write);
}

static int send_on_link(struct stream *stream, struct transfer *transfer)
{
	bool first = !stream->session.link->staged;
	size_t before = transfer->done;
	int result = session_transfer(&stream->session, ROUTE_LINK, transfer);

	if (unlikely(stream->session.link->staged) && transfer->done > before) {
		if (transfer_is_corked(&stream->session, transfer) && !cork_is_full(stream->session.link, 0))
			cork_hold(stream, first);
		else
			cork_push(stream);
	}
	if (result != -EAGAIN)
		return result;
	return makes_room(stream, transfer) ? TRANSFER_AGAIN : starve(stream);
}

/*
 * A call that has waited here goes on waiting here, because the kernel's own call would know neither how much of its
 * timeout is left nor of a signal that comes before it starts.
 */
static bool may_start_afresh(const struct stream *stream, const struct transfer *transfer)
{
	if (transfer->done || stream->closed)
		return false;
	if (transfer->waited && transfer->move)
		return anchor_poll(stream->anchor.fd) &
		       (POLLERR | POLLHUP | (transfer->direction == TX ? POLLOUT : POLLIN));
	return !transfer->waited && (!transfer->piecewise || stream->policy.pin);
}

/* The rest of a call, or a piece of a long one. It never consumes an error that the next call should get. */
static int continue_on_anchor(struct stream *stream, struct transfer *transfer)
{
	if (may_start_afresh(stream, transfer))
		return TRANSFER_BY_KERNEL;
	if (transfer->move && !transfer->done && !stream->closed)
		return -EAGAIN;
	if (transfer->move) {
		transfer->diverted = true;
		return transfer->done ? TRANSFER_FINISHED : -EBADF;
	}
	/* Other readers use the anchor without our lock, so a second piece might not adjoin the first. */
	if (is_content(transfer))
		return TRANSFER_FINISHED;
	if (transfer->done && stream_poll_anchor(stream) & POLLERR &&
	    (transfer->direction == TX || !anchor_unread(stream->anchor.fd)))
		return TRANSFER_FINISHED;

	int flags = transfer->flags & (MSG_PEEK | MSG_TRUNC | MSG_NOSIGNAL | MSG_MORE);
	long moved = transfer_on_anchor(stream->anchor.fd, transfer, transfer_left(transfer),
					flags | (transfer->done ? MSG_NOSIGNAL : 0));

	stream->waiting.room_edges += moved == -EAGAIN && transfer->direction == TX;
	if (moved <= 0)
		return moved;
	transfer_advance(transfer, moved);
	if (transfer->flags & MSG_PEEK)
		return TRANSFER_FINISHED;
	audit_count(&stream->audit, transfer->direction, moved);
	if (stream_warm(stream, moved)) {
		uint64_t kernel_calls = stream->kernel_calls;

		unlock(&stream->lock);
		stream_upgrader.warmed(stream, kernel_calls);
		lock(&stream->lock);
	}
	return is_content(transfer) ? TRANSFER_FINISHED : TRANSFER_AGAIN;
}

static int attempt(struct stream *stream, struct transfer *transfer)
{
	enum route route = stream->route[transfer->direction];

	if (route == ROUTE_KERNEL)
		return continue_on_anchor(stream, transfer);
	if (route == ROUTE_LINK && transfer->direction == TX)
		return send_on_link(stream, transfer);

	int result = session_transfer(&stream->session, route, transfer);

	if (transfer->must_step)
		stream_step(stream);
	else if (result == -EAGAIN && transfer->direction == TX)
		return stream_await_freeze(stream) ? TRANSFER_AGAIN : starve(stream);
	return result;
}

/* A caller that will not wait still drives the fabric once, or it would poll for ever in vain. */
static bool drive_fabric(struct stream *stream)
{
	uint32_t seen = stream->sequence;

	if (!link_needs_progress(stream->session.link) || !batch_before_empty_call())
		return false;
	unlock(&stream->lock);
	progress_run();
	lock(&stream->lock);
	return stream->sequence != seen;
}

bool transfer_may_wait(const struct stream *stream, const struct transfer *transfer)
{
	return !stream->anchor.nonblocking && !(transfer->flags & MSG_DONTWAIT) &&
	       !(share_overdue(&stream->share) >> transfer->direction & 1);
}

uint64_t transfer_deadline(const struct stream *stream, struct transfer *transfer)
{
	uint64_t timeout = stream->anchor.timeout[transfer->direction];

	if (!transfer->deadline)
		transfer->deadline = timeout ? clock_now() + timeout : NEVER;
	return transfer->deadline;
}

static int persist(struct stream *stream, struct transfer *transfer)
{
	struct transfer fresh = *transfer;
	bool driven = false;

	for (int result = -EAGAIN;;) {
		if (result == TRANSFER_AGAIN || !stream_is_steady(stream, transfer->direction))
			stream_step(stream);
		if (!transfer_left(transfer))
			return TRANSFER_FINISHED;
		if (transfer->flags & MSG_PEEK)
			*transfer = fresh;
		result = attempt(stream, transfer);
		if (result == TRANSFER_AGAIN)
			continue;
		if (result != -EAGAIN || transfer->ended || is_content(transfer) || !transfer_left(transfer))
			return result;
		if (!transfer_may_wait(stream, transfer)) {
			if (driven || !drive_fabric(stream))
				return result;
			driven = true;
			continue;
		}
		fresh.deadline = transfer_deadline(stream, transfer);
		transfer->waited = fresh.waited = true;
		result = ready_await(stream, transfer->direction, transfer->deadline);
		if (result)
			return result;
	}
}

long transfer_run(struct stream *stream, struct transfer *transfer)
{
	check_held(&stream->lock);
	stream->waiting.holds++;
	if (unlikely(load_relaxed(&stream->kernel_calls) & CALLS_AWAITED))
		stream_await_upgrade(stream, transfer->direction);
	if (transfer->piecewise && !stream_is_engaged(stream))
		stream_read_options(stream);

	int result = persist(stream, transfer);

	stream_let_go(stream);
	return transfer->done ? (long)transfer->done : result;
}
