/* Reading and writing in a session, with no wait. A route is one that session_route gave after the last step. */
#pragma once

#include <sys/uio.h>

#include "rstream/session/session.h"

enum { READABLE = POLLIN | POLLRDNORM, WRITABLE = POLLOUT | POLLWRNORM, ENDED = POLLRDHUP | POLLHUP | POLLERR };

/* Besides a negative errno, an attempt ends in one of these. */
enum {
	TRANSFER_FINISHED = 0,
	TRANSFER_AGAIN = 1, /* after a step */
	TRANSFER_BY_KERNEL = -5000, /* nothing was done: make the program's own call on the anchor */
};

/* What loopback carries in one packet, and so shows whole. A cork holds no full one back. */
enum { CORK_SEGMENT = 65483 };
enum { TRANSFER_QUICK_LIMIT = 16 << 10 };

struct transfer {
	enum direction direction;
	int flags; /* MSG_* */
	const struct iovec *parts; /* what is left, less `skip` bytes of the first */
	size_t count, skip;
	size_t total, done;
	/* In place of `parts`, for sendfile and splice: fills or empties a span. A count or a negative errno. */
	long (*move)(struct transfer *transfer, void *span, size_t length);
	void *context;
	bool ended; /* `move` has no more */
	bool must_step; /* before the call returns */

	/* The owner's. */
	bool watched; /* the socket is in an epoll set */
	bool unchecked; /* nobody has made sure that `move` can do the job, as the stream seemed cold */
	bool piecewise; /* so long that it should not wait in the kernel, where it could not upgrade */
	bool waited;
	bool diverted; /* cut short, because the rest belongs to the anchor and is not in `parts` */
	uint64_t deadline; /* 0 until it first waits */
};

/* One attempt, on any route but ROUTE_KERNEL. */
int session_transfer(struct session *session, enum route route, struct transfer *transfer);
/* The POLL* bits of the directions that are not on ROUTE_LINK, given those of the anchor. */
unsigned session_events(const struct session *session, enum route rx, enum route tx, unsigned anchor);
/* FIONREAD. */
uint64_t session_unread(const struct session *session, enum route rx);
/* A hand-back may wait for the channel before the writer freezes. TCP would take bytes meanwhile. */
bool session_is_about_to_freeze(const struct session *session, enum route tx);

void transfer_advance(struct transfer *transfer, size_t bytes);
/* Sends or receives up to `limit` of the bytes that are left, and does not advance. A count or a negative errno. */
long transfer_on_anchor(int fd, const struct transfer *transfer, uint64_t limit, int flags);

static inline size_t transfer_left(const struct transfer *transfer)
{
	return transfer->total - transfer->done;
}

/* Unlike a cork, MSG_MORE holds the rest of a long write only until the first segment is acknowledged. */
static inline bool transfer_is_corked(const struct session *session, const struct transfer *transfer)
{
	return session->corked || (transfer->flags & MSG_MORE && transfer->total <= CORK_SEGMENT);
}

/* Whether so many more bytes must be pushed. A writer must not wait for room that only hidden bytes could make. */
static inline bool cork_is_full(const struct link *link, size_t more)
{
	return link->staged + more >= least(CORK_SEGMENT, link->window / 4);
}

/* The common case of a write on ROUTE_LINK. False, with nothing done, for every other. It calls no owner. */
static ALWAYS_INLINE bool session_send_quickly(struct session *session, const void *bytes, size_t length)
{
	struct link *link = session->link;
	size_t fits = length;

	if (unlikely(link->written >= link->refresh_at || link_room(link) < length))
		link->ops->refresh_tx(link);
	if (unlikely(!link_holds(link, length)))
		return false;

	uint8_t *span = link_tx_span(link, link->written, &fits);

	if (unlikely(fits < length || link->state != LINK_UP || session->corked))
		return false;
	return likely(link_fill(link, span, bytes, length) && link->ops->publish(link, length));
}

/* The same for a read of bytes that the link has already shown. Returns their count, or 0. */
static ALWAYS_INLINE size_t session_receive_quickly(struct session *session, void *bytes, size_t size)
{
	struct link *link = session->link;
	size_t length = least(size, link_unread(link)), fits = length;

	if (!length)
		return 0;

	const uint8_t *span = link_rx_span(link, link->consumed, &fits);

	if (unlikely(fits < length || length > TRANSFER_QUICK_LIMIT || link->rx_sealed))
		return 0;
	return likely(user_copy(bytes, span, length) && link->ops->release(link, length)) ? length : 0;
}
