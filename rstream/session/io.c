#include "rstream/session/io.h"

#include <errno.h>

#include "rstream/base/secret.h"

enum { BOUNCE = 64 << 10, PARTS_AT_ONCE = 16 };

void transfer_advance(struct transfer *transfer, size_t bytes)
{
	transfer->done += bytes;
	if (transfer->move)
		return;
	for (transfer->skip += bytes; transfer->count && transfer->skip >= transfer->parts->iov_len; transfer->count--)
		transfer->skip -= transfer->parts++->iov_len;
}

/* A null pointer is refused even where no handler of ours would catch the fault. */
static bool copy_piece(struct session *session, const struct transfer *transfer, uint8_t *span, size_t length)
{
	uint8_t *base = transfer->parts->iov_base;

	if (transfer->direction == TX)
		return base && link_fill(session->link, span, base + transfer->skip, length);
	return transfer->flags & MSG_TRUNC || (base && user_copy(base + transfer->skip, span, length));
}

/* Copies between a span and the program's buffers, and advances. False after a fault. */
static bool copy(struct session *session, struct transfer *transfer, uint8_t *span, size_t length)
{
	transfer_advance(transfer, 0);
	while (length) {
		size_t piece = least(length, transfer->parts->iov_len - transfer->skip);

		if (!copy_piece(session, transfer, span, piece))
			return false;
		transfer_advance(transfer, piece);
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
 * Moves up to `length` bytes at this offset of the link, span by span. Returns the count or a negative errno.
 * As in the kernel, a piece with a fault in it does not count at all.
 */
static long exchange(struct session *session, uint64_t offset, struct transfer *transfer, size_t length)
{
	size_t piece = length, done = transfer->done;

	if (transfer->move) {
		uint8_t *span = span_at(session->link, transfer, offset, &piece);
		long moved = transfer->move(transfer, span, piece);

		transfer->ended = moved <= 0 || ((size_t)moved < piece && transfer->direction == RX);
		transfer_advance(transfer, moved > 0 ? moved : 0);
		return moved;
	}
	for (size_t at = 0; (piece = length - at); at += piece) {
		uint8_t *span = span_at(session->link, transfer, offset + at, &piece);

		if (!copy(session, transfer, span, piece)) {
			transfer->done = done;
			transfer->ended = true;
			return -EFAULT;
		}
	}
	return length;
}

/* Loopback shows a write of up to one segment whole. A longer one goes in pieces, which the peer reads meanwhile. */
static bool is_one_segment(const struct transfer *transfer)
{
	return transfer->total <= CORK_SEGMENT;
}

/* `rest` is what the transfer will be once the piece counts. */
static bool commit_piece(struct session *session, const struct transfer *rest, size_t length)
{
	struct link *link = session->link;
	bool hidden = transfer_is_corked(session, rest) ? !cork_is_full(link, length)
							: is_one_segment(rest) && transfer_left(rest);

	return unlikely(hidden) ? link->ops->stage(link, length) : link->ops->publish(link, length);
}

static int leave_link(struct session *session, enum reason why)
{
	session->link->ops->refresh_tx(session->link);
	session_record_leave(session, session->link->failure ?: why);
	return TRANSFER_AGAIN;
}

/* How many of the next bytes the link may take straight from the program's buffer; or 0. */
static size_t direct_length(const struct session *session, const struct transfer *transfer)
{
	if (likely(!session->link->sends_directly) || transfer->move || !transfer->parts->iov_base ||
	    transfer_is_corked(session, transfer))
		return 0;

	size_t length = least(transfer->parts->iov_len - transfer->skip, transfer_left(transfer));

	if (length < LINK_SHORTEST_DIRECT || (is_one_segment(transfer) && length < transfer_left(transfer)))
		return 0;
	return least(length, LINK_LONGEST_DIRECT);
}

static bool send_directly(struct session *session, struct transfer *transfer, size_t length)
{
	const uint8_t *bytes = (const uint8_t *)transfer->parts->iov_base + transfer->skip;

	if ((is_one_segment(transfer) && length < transfer_left(transfer)) ||
	    !session->link->ops->send_directly(session->link, bytes, length))
		return false;
	transfer_advance(transfer, length);
	session_owner->link_carried(session, TX, length);
	return true;
}

static int send_pieces(struct session *session, struct transfer *transfer)
{
	struct link *link = session->link;

	while (transfer_left(transfer) && !transfer->ended) {
		struct transfer next = *transfer;
		size_t direct = direct_length(session, transfer);
		size_t length = is_one_segment(transfer) ? transfer_left(transfer)
							 : least(transfer_left(transfer), direct ?: link->ops->piece);

		if (link_room(link) < length || link->written >= link->refresh_at)
			link->ops->refresh_tx(link);
		if (link->state != LINK_UP || link->tx_frozen)
			return TRANSFER_AGAIN;
		/* A small write goes whole or not at all, so that those of several threads do not mingle. */
		if (!link_room(link) ||
		    link_room(link) < least(transfer_left(transfer), link->window / (transfer->done ? 8 : 4)))
			return -EAGAIN;
		length = least(length, link_room(link));
		if (unlikely(!link_holds(link, length)) && !link->ops->grow(link, length))
			return leave_link(session, REASON_MEMORY);
		length = link_reserve(link, length);
		if (unlikely(!length))
			return link->congested ? -EAGAIN : leave_link(session, REASON_SLOW_READER);
		if (direct && send_directly(session, transfer, length))
			continue;

		long moved = exchange(session, link->written, &next, length);

		if (unlikely(moved <= 0))
			link_reserve(link, 0);
		if (moved < 0)
			return moved;
		if (moved && !commit_piece(session, &next, moved)) {
			/* What came from a pipe cannot be put back. */
			if (transfer->move)
				*transfer = next;
			session_record(session, EVENT(UNPUBLISHED, .count = transfer->move ? moved : 0));
			return TRANSFER_AGAIN;
		}
		*transfer = next;
		session_owner->link_carried(session, TX, moved);
	}
	return TRANSFER_FINISHED;
}

/* Reads what the link holds. */
static int receive_on_link(struct session *session, struct transfer *transfer)
{
	struct link *link = session->link;
	uint64_t peeked = 0;

	while (transfer_left(transfer) && !transfer->ended && link_unread(link) > peeked) {
		size_t length = least(least(transfer_left(transfer), link->ops->piece), link_unread(link) - peeked);
		struct transfer before = *transfer;
		long moved = exchange(session, link->consumed + peeked, transfer, length);

		if (moved <= 0)
			return moved;
		if (transfer->flags & MSG_PEEK) {
			peeked += moved;
			continue;
		}
		if (!link->ops->release(link, moved)) {
			/* The peer replays from an earlier offset. Only we would discard the overlap. */
			if (session->epoch.escape && session->epoch.rx != RX_SALVAGING && !transfer->move) {
				*transfer = before;
				return TRANSFER_AGAIN;
			}
			session_owner->publish_ownership(session, OWNERSHIP_HAZARD);
			link->consumed += moved;
		}
		session_owner->link_carried(session, RX, moved);
	}
	return TRANSFER_FINISHED;
}

long transfer_on_anchor(int fd, const struct transfer *transfer, uint64_t limit, int flags)
{
	struct iovec parts[PARTS_AT_ONCE];
	size_t count = 0;

	if (!transfer->done && limit == transfer->total)
		return anchor_transfer(fd, transfer->direction == TX, transfer->parts, transfer->count, flags);
	for (size_t i = 0, skip = transfer->skip; i < transfer->count && count < PARTS_AT_ONCE && limit;
	     i++, skip = 0) {
		size_t length = least(transfer->parts[i].iov_len - skip, limit);

		parts[count] = (struct iovec){ (char *)transfer->parts[i].iov_base + skip, length };
		count += length > 0;
		limit -= length;
	}
	return anchor_transfer(fd, transfer->direction == TX, parts, count, flags);
}

/* The bytes leave the anchor only once the pipe has taken them. */
static long splice_from_anchor(struct session *session, struct transfer *transfer, uint64_t limit)
{
	void *bounce = secret_pages_get(BOUNCE);
	long length = bounce ? anchor_receive(session->anchor->fd, bounce, least(limit, BOUNCE), MSG_PEEK) : 0;
	long moved = length > 0 ? transfer->move(transfer, bounce, length) : length;

	pages_put(bounce, BOUNCE);
	transfer->ended = !bounce || (length > 0 && moved < length);
	if (!bounce)
		return -ENOMEM;
	return moved <= 0 ? moved : anchor_discard(session->anchor->fd, moved);
}

static long take_from_anchor(struct session *session, struct transfer *transfer, uint64_t limit)
{
	/* As in the kernel, a read that has bytes to return leaves the error for the next, which may be a relative's.
	 */
	if (transfer->done && anchor_poll(session->anchor->fd) & POLLERR && !anchor_unread(session->anchor->fd))
		return 0;
	limit = least(limit, transfer_left(transfer));

	long taken = transfer->move ? splice_from_anchor(session, transfer, limit)
				    : transfer_on_anchor(session->anchor->fd, transfer, limit,
							 transfer->flags & (MSG_PEEK | MSG_TRUNC));

	transfer->ended |= taken == -EFAULT;
	if (taken <= 0)
		return taken;
	transfer_advance(transfer, taken);
	if (!(transfer->flags & MSG_PEEK)) {
		session_record(session, EVENT(ANCHOR_READ, .count = taken));
		session_owner->anchor_carried(session, RX, taken, true);
	}
	return taken;
}

static int take_error(struct session *session, struct transfer *transfer)
{
	int error = session->epoch.error;

	if (session->epoch.fate == FATE_RESET)
		anchor_take_error(session->anchor->fd);
	session_record(session, EVENT(ERROR_TAKEN));
	transfer->must_step = true;
	return -error;
}

/* Nothing can be read now. `anchor_ended` when the anchor gave an end of stream or an error. */
static int explain_nothing(struct session *session, struct transfer *transfer, bool anchor_ended)
{
	const struct epoch *epoch = &session->epoch;
	bool over = epoch_is_broken(epoch) || (epoch_knows_end(epoch) && (anchor_ended || epoch->error));

	if (transfer->done)
		return over ? TRANSFER_FINISHED : -EAGAIN;
	if (epoch_is_broken(epoch) && epoch->fate != FATE_RESET) {
		session_record(session, EVENT(RAN_INTO_BREAK));
		return TRANSFER_AGAIN;
	}
	if (over && epoch->error)
		return take_error(session, transfer);
	return over || epoch_is_shut(epoch, RX) ? TRANSFER_FINISHED : -EAGAIN;
}

/* A peek cannot move on to the next source by consuming, so it walks them itself. */
static void peek_past_anchor(struct session *session, struct transfer *transfer, struct read_plan plan)
{
	if (plan.source == READ_LINK || (plan.source == READ_ANCHOR && transfer->done == plan.limit))
		receive_on_link(session, transfer);
	/* An empty anchor would give its error away. */
	if (plan.source == READ_LINK && session->epoch.rx == RX_SALVAGING && transfer_left(transfer) &&
	    !transfer->ended && anchor_unread(session->anchor->fd))
		take_from_anchor(session, transfer, UINT64_MAX);
}

/*
 * Until the writer has started, only bytes that were in the anchor before a look at its notice are sure to come first.
 * A later one may be from the heir of a writer that has since started, written to the link, and died.
 */
static bool limit_to_bytes_before_start(struct session *session, struct read_plan *plan)
{
	const struct epoch *epoch = &session->epoch;
	struct link *link = session->link;

	if (!epoch->shared_offsets || epoch->theirs.flags & NOTICE_STARTED || epoch_knows_end(epoch) ||
	    epoch_is_broken(epoch))
		return true;
	plan->limit = anchor_unread(session->anchor->fd);
	plan->source = plan->limit ? READ_ANCHOR : READ_NOTHING;
	return !link_fetch_notice(link, epoch->theirs.flags, &(struct notice){ 0 });
}

static int receive_from_next_source(struct session *session, struct transfer *transfer)
{
	const struct epoch *epoch = &session->epoch;
	struct read_plan plan = session_plan(session);
	size_t before = transfer->done;
	long taken = -EAGAIN;

	if (!limit_to_bytes_before_start(session, &plan))
		return TRANSFER_AGAIN;
	if (plan.source == READ_ANCHOR && epoch->fate != FATE_RESET)
		taken = take_from_anchor(session, transfer, plan.limit);
	if (transfer->flags & MSG_PEEK && epoch->rx != RX_DONE)
		peek_past_anchor(session, transfer, plan);
	else if (plan.source == READ_LINK)
		taken = receive_on_link(session, transfer) ?: -EAGAIN;
	if (transfer->ended && transfer->done == before)
		return transfer->move ? taken : -EFAULT;
	if (transfer->ended)
		return TRANSFER_FINISHED;
	if (transfer->done > before || taken == TRANSFER_AGAIN)
		return transfer->flags & MSG_PEEK ? -EAGAIN : TRANSFER_AGAIN;
	session_save_error(session, taken);
	return explain_nothing(session, transfer, taken != -EAGAIN);
}

/* All that is there is taken before the next step, which may open the anchor to other readers. */
static int receive_carefully(struct session *session, struct transfer *transfer)
{
	size_t before = transfer->done;
	int result = receive_from_next_source(session, transfer);

	while (result == TRANSFER_AGAIN && !transfer->move && transfer->done > before && transfer_left(transfer)) {
		before = transfer->done;
		receive_from_next_source(session, transfer);
	}
	return transfer->ended && result == TRANSFER_AGAIN ? TRANSFER_FINISHED : result;
}

static int receive_steadily(struct session *session, struct transfer *transfer)
{
	struct link *link = session->link;

	for (;;) {
		if (link_unread(link) < transfer_left(transfer))
			link->ops->refresh_rx(link);
		if (link->state != LINK_UP || link->rx_sealed || link->rx_frozen)
			return TRANSFER_AGAIN;
		if (!link_unread(link))
			return -EAGAIN;

		int result = receive_on_link(session, transfer);

		if (result || transfer->ended || !transfer_left(transfer))
			return result;
		if (transfer->flags & MSG_PEEK)
			return -EAGAIN;
	}
}

static int send_carefully(struct session *session, struct transfer *transfer)
{
	if (epoch_is_broken(&session->epoch)) {
		/* An error that we have taken off the anchor is due to the first write too. It stays for the reader. */
		int error = session->epoch.fate == FATE_RESET ? 0 : session->epoch.error;

		session_record(session, EVENT(RAN_INTO_BREAK));
		transfer->must_step = true;
		if (transfer->done)
			return TRANSFER_FINISHED;
		return error ? -error : TRANSFER_BY_KERNEL;
	}
	if (session->epoch.error)
		return transfer->done ? TRANSFER_FINISHED : take_error(session, transfer);
	if (!epoch_is_shut(&session->epoch, TX))
		return -EAGAIN;
	if (!(transfer->flags & MSG_NOSIGNAL) && !transfer->done)
		anchor_raise_sigpipe();
	return -EPIPE;
}

int session_transfer(struct session *session, enum route route, struct transfer *transfer)
{
	if (transfer->direction == TX)
		return route == ROUTE_LINK ? send_pieces(session, transfer) : send_carefully(session, transfer);
	return route == ROUTE_LINK ? receive_steadily(session, transfer) : receive_carefully(session, transfer);
}
