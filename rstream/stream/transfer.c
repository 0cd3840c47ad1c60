#include "rstream/stream/transfer.h"

#include <errno.h>
#include <limits.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/base/sys.h"
#include "rstream/stream/ready.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/progress.h"

enum { BOUNCE = 64 << 10, PARTS_AT_ONCE = 16 };
/* Besides a negative errno, an attempt ends in one of these. */
enum { FINISHED = 0, AGAIN = 1 };

static size_t left(const struct transfer *transfer)
{
	return transfer->total - transfer->done;
}

static bool is_content(const struct transfer *transfer)
{
	return transfer->done && transfer->direction == RX && !(transfer->flags & MSG_WAITALL);
}

static void advance(struct transfer *transfer, size_t bytes)
{
	transfer->done += bytes;
	if (transfer->move)
		return;
	for (transfer->skip += bytes; transfer->count && transfer->skip >= transfer->parts->iov_len; transfer->count--)
		transfer->skip -= transfer->parts++->iov_len;
}

/* A null pointer is refused even where no handler of ours would catch the fault. */
static bool copy_piece(struct stream *stream, const struct transfer *transfer, uint8_t *span, size_t length)
{
	uint8_t *base = transfer->parts->iov_base;

	if (transfer->direction == TX)
		return base && transfer_fill(stream, span, base + transfer->skip, length);
	return transfer->flags & MSG_TRUNC || (base && user_copy(base + transfer->skip, span, length));
}

/* Copies between a span and the program's buffers, and advances. False after a fault. */
static bool copy(struct stream *stream, struct transfer *transfer, uint8_t *span, size_t length)
{
	advance(transfer, 0);
	while (length) {
		size_t piece = least(length, transfer->parts->iov_len - transfer->skip);

		if (!copy_piece(stream, transfer, span, piece))
			return false;
		advance(transfer, piece);
		span += piece;
		length -= piece;
	}
	return true;
}

static uint8_t *span_at(const struct link *link, const struct transfer *transfer, uint64_t offset, size_t *length)
{
	return transfer->direction == TX ? link_tx_span(link, offset, length) : link_rx_span(link, offset, length);
}

/*
 * Moves up to `length` bytes at this offset of the link, across its ring's wrap. Returns the count or a negative errno.
 * As in the kernel, a piece with a fault in it does not count at all.
 */
static long exchange(struct stream *stream, uint64_t offset, struct transfer *transfer, size_t length)
{
	size_t first = length, second;
	uint8_t *span = span_at(stream->link, transfer, offset, &first);

	if (transfer->move) {
		long moved = transfer->move(transfer, span, first);

		transfer->ended = moved <= 0 || ((size_t)moved < first && transfer->direction == RX);
		advance(transfer, moved > 0 ? moved : 0);
		return moved;
	}

	size_t done = transfer->done;

	second = length - first;
	if (copy(stream, transfer, span, first) &&
	    (!second ||
	     copy(stream, transfer, span_at(stream->link, transfer, offset + first, &second), length - first)))
		return length;
	transfer->done = done;
	transfer->ended = true;
	return -EFAULT;
}

static int starve(struct stream *stream)
{
	timers_starved(stream);
	/* An edge-triggered watch must now look out for room. */
	store_release(&stream->sequence, stream->sequence + 1);
	stream_owner.notify(stream);
	return -EAGAIN;
}

/* Loopback shows a write of up to one segment whole. A longer one goes in pieces, which the peer reads meanwhile. */
static bool is_one_segment(const struct transfer *transfer)
{
	return transfer->total <= CORK_SEGMENT;
}

/* Unlike a cork, MSG_MORE holds the rest of a long write only until the first segment is acknowledged. */
static bool is_corked(const struct stream *stream, const struct transfer *transfer)
{
	return stream->cork.on || (transfer->flags & MSG_MORE && is_one_segment(transfer));
}

/* `rest` is what the transfer will be once the piece counts. */
static bool commit_piece(struct stream *stream, const struct transfer *rest, size_t length)
{
	struct link *link = stream->link;
	bool hidden = is_corked(stream, rest) ? !cork_is_full(link, length) : is_one_segment(rest) && left(rest);

	return unlikely(hidden) ? link->ops->stage(link, length) : link->ops->publish(link, length);
}

static int leave_link(struct stream *stream, enum reason why)
{
	stream_record_leave(stream, why);
	return AGAIN;
}

static int send_pieces(struct stream *stream, struct transfer *transfer)
{
	struct link *link = stream->link;

	while (left(transfer) && !transfer->ended) {
		struct transfer next = *transfer;
		size_t length = is_one_segment(transfer) ? left(transfer) : least(left(transfer), link->ops->piece);

		if (link_room(link) < length || link->written >= link->refresh_at)
			link->ops->refresh_tx(link);
		if (link->state != LINK_UP || link->tx_frozen)
			return AGAIN;
		/* A small write goes whole or not at all, so that those of several threads do not mingle. */
		if (link_room(link) < least(left(transfer), link->window / (transfer->done ? 8 : 4)))
			return -EAGAIN;
		length = least(length, link_room(link));
		if (unlikely(!link_holds(link, length)) && !link->ops->grow(link, length))
			return leave_link(stream, REASON_MEMORY);
		length = link_reserve(link, length);
		if (unlikely(!length)) {
			link->ops->refresh_tx(link);
			return link->congested ? -EAGAIN : leave_link(stream, link->failure ?: REASON_SLOW_READER);
		}

		long moved = exchange(stream, link->written, &next, length);

		if (unlikely(moved <= 0))
			link_reserve(link, 0);
		if (moved < 0)
			return moved;
		if (moved && !commit_piece(stream, &next, moved)) {
			/* What came from a pipe cannot be put back. */
			if (transfer->move)
				*transfer = next;
			stream_record(stream, (struct epoch_event){ .kind = EVENT_UNPUBLISHED,
								    .count = transfer->move ? moved : 0 });
			return AGAIN;
		}
		*transfer = next;
		transfer_account(stream, TX, moved);
	}
	return FINISHED;
}

static bool makes_room(struct stream *stream, struct transfer *transfer)
{
	struct overflow_write write = { transfer->done, left(transfer), &transfer->deadline, transfer->watched };

	return !transfer_may_wait(stream, transfer) && overflow_make_room(stream, write);
}

static int send_on_link(struct stream *stream, struct transfer *transfer)
{
	bool first = !stream->link->staged;
	size_t before = transfer->done;
	int result = send_pieces(stream, transfer);

	stream->reads_in_a_row = 0;
	if (unlikely(stream->link->staged) && transfer->done > before) {
		if (is_corked(stream, transfer) && !cork_is_full(stream->link, 0))
			cork_hold(stream, first);
		else
			cork_push(stream);
	}
	if (result != -EAGAIN)
		return result;
	return makes_room(stream, transfer) ? AGAIN : starve(stream);
}

/* Reads what the link holds. */
static int receive_on_link(struct stream *stream, struct transfer *transfer)
{
	struct link *link = stream->link;
	uint64_t peeked = 0;

	stream->reads_in_a_row++;
	while (left(transfer) && !transfer->ended && link_unread(link) > peeked) {
		size_t length = least(least(left(transfer), link->ops->piece), link_unread(link) - peeked);
		struct transfer before = *transfer;
		long moved = exchange(stream, link->consumed + peeked, transfer, length);

		if (moved <= 0)
			return moved;
		if (transfer->flags & MSG_PEEK) {
			peeked += moved;
			continue;
		}
		if (!link->ops->release(link, moved)) {
			/* The peer replays from an earlier offset. We can discard the overlap, and nobody else would.
			 */
			if (stream->epoch.escape && stream->epoch.rx != RX_SALVAGING && !transfer->move) {
				*transfer = before;
				return AGAIN;
			}
			share_set_ownership(&stream->share, OWNERSHIP_HAZARD, 0);
			link->consumed += moved;
		}
		transfer_account(stream, RX, moved);
	}
	return FINISHED;
}

static long call_anchor(const struct stream *stream, const struct transfer *transfer, uint64_t limit, int flags)
{
	struct iovec parts[PARTS_AT_ONCE];
	struct msghdr header = { .msg_iov = parts };

	if (!transfer->done && limit == transfer->total) {
		header = (struct msghdr){ .msg_iov = (struct iovec *)transfer->parts, .msg_iovlen = transfer->count };
		limit = 0;
	}
	for (size_t i = 0, skip = transfer->skip; i < transfer->count && header.msg_iovlen < PARTS_AT_ONCE && limit;
	     i++, skip = 0) {
		size_t length = least(transfer->parts[i].iov_len - skip, limit);

		parts[header.msg_iovlen] = (struct iovec){ (char *)transfer->parts[i].iov_base + skip, length };
		header.msg_iovlen += length > 0;
		limit -= length;
	}
	if (transfer->direction == TX)
		return sys(sendmsg, stream->anchor.fd, &header, MSG_DONTWAIT | flags);
	return sys(recvmsg, stream->anchor.fd, &header, MSG_DONTWAIT | flags);
}

/* The bytes leave the anchor only once the pipe has taken them. */
static long splice_from_anchor(struct stream *stream, struct transfer *transfer, uint64_t limit)
{
	void *bounce = secret_pages_get(BOUNCE);
	long length = bounce ? sys(recvfrom, stream->anchor.fd, bounce, least(limit, BOUNCE), MSG_PEEK | MSG_DONTWAIT,
				   NULL, NULL)
			     : 0;
	long moved = length > 0 ? transfer->move(transfer, bounce, length) : length;

	pages_put(bounce, BOUNCE);
	transfer->ended = !bounce || (length > 0 && moved < length);
	if (!bounce)
		return -ENOMEM;
	return moved <= 0 ? moved : anchor_discard(stream->anchor.fd, moved);
}

static long take_from_anchor(struct stream *stream, struct transfer *transfer, uint64_t limit)
{
	limit = least(limit, left(transfer));

	long taken = transfer->move ? splice_from_anchor(stream, transfer, limit)
				    : call_anchor(stream, transfer, limit, transfer->flags & (MSG_PEEK | MSG_TRUNC));

	transfer->ended |= taken == -EFAULT;
	if (taken <= 0)
		return taken;
	advance(transfer, taken);
	if (!(transfer->flags & MSG_PEEK)) {
		stream_record(stream, (struct epoch_event){ .kind = EVENT_ANCHOR_READ, .count = taken });
		audit_count(&stream->audit, RX, taken);
		stream_warm(stream, taken);
	}
	return taken;
}

static int take_error(struct stream *stream)
{
	int error = stream->epoch.error;

	if (stream->epoch.fate == FATE_RESET)
		anchor_take_error(stream->anchor.fd);
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_ERROR_TAKEN });
	return -error;
}

/* Nothing can be read now. `anchor_ended` when the anchor gave an end of stream or an error. */
static int explain_nothing(struct stream *stream, struct transfer *transfer, bool anchor_ended)
{
	const struct epoch *epoch = &stream->epoch;
	bool over = epoch_is_broken(epoch) || (epoch_knows_end(epoch) && (anchor_ended || epoch->error));

	if (transfer->done)
		return over ? FINISHED : -EAGAIN;
	if (epoch_is_broken(epoch) && epoch->fate != FATE_RESET) {
		stream_step_with(stream, (struct epoch_event){ .kind = EVENT_RAN_INTO_BREAK });
		return AGAIN;
	}
	if (over && epoch->error)
		return take_error(stream);
	return over || epoch_is_shut(epoch, RX) ? FINISHED : -EAGAIN;
}

/* A peek cannot move on to the next source by consuming, so it walks them itself. */
static void peek_past_anchor(struct stream *stream, struct transfer *transfer, struct read_plan plan)
{
	if (plan.source == READ_LINK || transfer->done == plan.limit)
		receive_on_link(stream, transfer);
	if (plan.source == READ_LINK && stream->epoch.rx == RX_SALVAGING && left(transfer) && !transfer->ended)
		take_from_anchor(stream, transfer, UINT64_MAX);
}

/*
 * Until the writer has started, only bytes that were in the anchor before a look at its notice are sure to come first.
 * A later one may be from the heir of a writer that has since started, written to the link, and died.
 */
static bool limit_to_bytes_before_start(struct stream *stream, struct read_plan *plan)
{
	const struct epoch *epoch = &stream->epoch;
	struct link *link = stream->link;

	if (!link->ops->fetch_notice || epoch->theirs.flags & NOTICE_STARTED || epoch_knows_end(epoch) ||
	    epoch_is_broken(epoch))
		return true;
	plan->limit = anchor_unread(stream->anchor.fd);
	plan->source = plan->limit ? READ_ANCHOR : READ_NOTHING;
	return !link->ops->fetch_notice(link, epoch->theirs.flags, &(struct notice){ 0 });
}

static int receive_from_next_source(struct stream *stream, struct transfer *transfer)
{
	const struct epoch *epoch = &stream->epoch;
	struct read_plan plan = stream_plan(stream);
	size_t before = transfer->done;
	long taken = -EAGAIN;

	if (!limit_to_bytes_before_start(stream, &plan))
		return AGAIN;
	if (plan.source == READ_ANCHOR && epoch->fate != FATE_RESET)
		taken = take_from_anchor(stream, transfer, plan.limit);
	if (transfer->flags & MSG_PEEK && epoch->rx != RX_DONE)
		peek_past_anchor(stream, transfer, plan);
	else if (plan.source == READ_LINK)
		taken = receive_on_link(stream, transfer) ?: -EAGAIN;
	if (transfer->ended && transfer->done == before)
		return transfer->move ? taken : -EFAULT;
	if (transfer->ended)
		return FINISHED;
	if (transfer->done > before || taken == AGAIN)
		return transfer->flags & MSG_PEEK ? -EAGAIN : AGAIN;
	stream_save_error(stream, taken);
	return explain_nothing(stream, transfer, taken != -EAGAIN);
}

/* All that is there is taken before the next step, which may open the anchor to other readers. */
static int receive_carefully(struct stream *stream, struct transfer *transfer)
{
	size_t before = transfer->done;
	int result = receive_from_next_source(stream, transfer);

	while (result == AGAIN && !transfer->move && transfer->done > before && left(transfer)) {
		before = transfer->done;
		receive_from_next_source(stream, transfer);
	}
	return transfer->ended && result == AGAIN ? FINISHED : result;
}

static int receive_steadily(struct stream *stream, struct transfer *transfer)
{
	struct link *link = stream->link;

	for (;;) {
		if (link_unread(link) < left(transfer))
			link->ops->refresh_rx(link);
		if (link->state != LINK_UP || link->rx_sealed || link->rx_frozen)
			return AGAIN;
		if (!link_unread(link))
			return -EAGAIN;

		int result = receive_on_link(stream, transfer);

		if (result || transfer->ended || !left(transfer))
			return result;
		if (transfer->flags & MSG_PEEK)
			return -EAGAIN;
	}
}

static int send_carefully(struct stream *stream, struct transfer *transfer)
{
	if (epoch_is_broken(&stream->epoch)) {
		/* An error that we have taken off the anchor is due to the first write too. It stays for the reader. */
		int error = stream->epoch.fate == FATE_RESET ? 0 : stream->epoch.error;

		stream_step_with(stream, (struct epoch_event){ .kind = EVENT_RAN_INTO_BREAK });
		if (transfer->done)
			return FINISHED;
		return error ? -error : TRANSFER_BY_KERNEL;
	}
	if (stream->epoch.error)
		return transfer->done ? FINISHED : take_error(stream);
	if (!epoch_is_shut(&stream->epoch, TX))
		return stream_await_freeze(stream) ? AGAIN : starve(stream);
	if (!(transfer->flags & MSG_NOSIGNAL) && !transfer->done) {
		long process = sys(getpid), thread = sys(gettid);

		sys(tgkill, process, thread, SIGPIPE);
	}
	return -EPIPE;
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
		return transfer->done ? FINISHED : -EBADF;
	}
	/* Other readers use the anchor without our lock, so a second piece might not adjoin the first. */
	if (is_content(transfer))
		return FINISHED;
	if (transfer->done && probe_poll(stream) & POLLERR &&
	    (transfer->direction == TX || !anchor_unread(stream->anchor.fd)))
		return FINISHED;

	int flags = transfer->flags & (MSG_PEEK | MSG_TRUNC | MSG_NOSIGNAL | MSG_MORE);
	long moved = call_anchor(stream, transfer, left(transfer), flags | (transfer->done ? MSG_NOSIGNAL : 0));

	stream->waiting.room_edges += moved == -EAGAIN && transfer->direction == TX;
	if (moved <= 0)
		return moved;
	advance(transfer, moved);
	if (transfer->flags & MSG_PEEK)
		return FINISHED;
	audit_count(&stream->audit, transfer->direction, moved);
	if (stream_warm(stream, moved)) {
		uint64_t kernel_calls = stream->kernel_calls;

		unlock(&stream->lock);
		stream_become_busy(stream, kernel_calls);
		lock(&stream->lock);
	}
	return is_content(transfer) ? FINISHED : AGAIN;
}

static int attempt(struct stream *stream, struct transfer *transfer)
{
	enum direction direction = transfer->direction;

	if (stream_is_steady(stream, direction))
		return direction == TX ? send_on_link(stream, transfer) : receive_steadily(stream, transfer);
	if (stream->route[direction] == ROUTE_KERNEL)
		return continue_on_anchor(stream, transfer);
	return direction == TX ? send_carefully(stream, transfer) : receive_carefully(stream, transfer);
}

/* A caller that will not wait still drives the fabric once, or it would poll for ever in vain. */
static bool drive_fabric(struct stream *stream)
{
	uint32_t seen = stream->sequence;

	if (!link_needs_progress(stream->link) || !batch_before_empty_call())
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
		if (result == AGAIN || !stream_is_steady(stream, transfer->direction))
			stream_step(stream);
		if (!left(transfer))
			return FINISHED;
		if (transfer->flags & MSG_PEEK)
			*transfer = fresh;
		result = attempt(stream, transfer);
		if (result == AGAIN)
			continue;
		if (result != -EAGAIN || transfer->ended || is_content(transfer) || !left(transfer))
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
