/* Reading and writing a stream that is, or may come to be, on a link. With the stream's lock. */
#pragma once

#include <string.h>
#include <sys/uio.h>

#include "rstream/stream/epoch.h"
#include "rstream/stream/spin.h"

/* The result for "nothing was done: make the program's own call on the anchor". */
enum { TRANSFER_BY_KERNEL = -5000 };

struct transfer {
	enum direction direction;
	int flags; /* MSG_* */
	const struct iovec *parts; /* what is left, less `skip` bytes of the first */
	size_t count, skip;
	size_t total, done;
	/* In place of `parts`, for sendfile and splice: fills or empties a span. Returns a count or a negative errno.
	 */
	long (*move)(struct transfer *transfer, void *span, size_t length);
	void *context;
	bool unchecked; /* nobody has made sure that `move` can do the job, as the stream seemed cold */
	bool piecewise; /* so long that it should not wait in the kernel, where it could not upgrade */
	bool ended; /* `move` has no more */
	bool diverted; /* cut short, because the rest belongs to the anchor and is not in `parts` */
};

/* Returns the count, a negative errno, -ERESTART or TRANSFER_BY_KERNEL. It drops the lock when it waits. */
long transfer_run(struct stream *stream, struct transfer *transfer);

static inline void transfer_count(_Atomic uint64_t *counter, size_t bytes)
{
	store_relaxed(counter, load_relaxed(counter) + bytes);
}

enum { TRANSFER_QUICK_LIMIT = 16 << 10, TRANSFER_AHEAD = 1024, TRANSFER_ONE_WAY = 64, TRANSFER_GLANCES = 100 };

/* The common case of a write on ROUTE_SHM. False, with nothing done, for every other. */
static ALWAYS_INLINE bool transfer_quick_send(struct stream *stream, const void *bytes, size_t length)
{
	struct link *link = &stream->shm.link;
	size_t fits = length;

	if (unlikely(link->written >= stream->shm.rewind_at || link_room(link) < length))
		shm_refresh_tx(link);

	uint8_t *span = link_span(link, link->tx_ring, link->written - link->tx_origin, &fits);

	if (unlikely(fits < length || link_room(link) < length || link->state != LINK_UP))
		return false;
	memcpy(span, bytes, length);
	if (unlikely(!shm_publish(link, length)))
		return false;
	/* The next commit waits for its bytes' cache line, which the reader has; so that is asked for early. */
	if (link_room(link) > TRANSFER_AHEAD)
		prefetch_for_write(link->tx_ring +
				   ((link->written + TRANSFER_AHEAD - link->tx_origin) & (link->window - 1)));
	stream->reads_in_a_row = 0;
	transfer_count(&stream->row->fast_sent, length);
	if (unlikely(stream->shm.bells_due))
		epoch_ring(stream);
	return true;
}

/* Asking for the bytes' cache line as well lets it travel together with the offset's. */
static inline void transfer_await_briefly(struct stream *stream)
{
	struct link *link = &stream->shm.link;

	for (int i = 0; i < TRANSFER_GLANCES && load_relaxed(&stream->shm.rx->head) == link->received; i++) {
		link_prefetch_unread(link);
		cpu_relax();
	}
	shm_refresh_rx(link);
}

/* The common case of a read on ROUTE_SHM. 0, with nothing done, for every other. */
static ALWAYS_INLINE size_t transfer_quick_receive(struct stream *stream, void *bytes, size_t size, bool may_wait,
						   bool alone)
{
	struct link *link = &stream->shm.link;

	if (link_unread(link) < size) {
		uint64_t known = link->received;

		if (unlikely(stream->reads_in_a_row > TRANSFER_ONE_WAY) && stream->close_behind && !link_unread(link) &&
		    may_wait && !stream->nonblocking)
			spin_fall_behind();
		shm_refresh_rx(link);
		/* With no other thread after the lock, a prompt answer is awaited right here. */
		if (!link_unread(link) && alone && may_wait && !stream->nonblocking && spin_is_paying())
			transfer_await_briefly(stream);
		stream->close_behind = link->received - known < TRANSFER_QUICK_LIMIT &&
				       (size < TRANSFER_QUICK_LIMIT || link->received != known);
	}

	size_t length = least(size, link_unread(link)), fits = length;
	const uint8_t *span = link_span(link, link->rx_ring, link->consumed - link->rx_origin, &fits);

	if (unlikely(!length || fits < length || length > TRANSFER_QUICK_LIMIT || stream->shm.rx_frozen))
		return 0;
	memcpy(bytes, span, length);
	if (unlikely(!shm_release(link, length)))
		return 0;
	stream->reads_in_a_row++;
	transfer_count(&stream->row->fast_received, length);
	if (unlikely(stream->shm.bells_due))
		epoch_ring(stream);
	return length;
}
