/* Reading and writing a stream that is, or may come to be, on a link. With the stream's lock. */
#pragma once

#include <sys/uio.h>

#include "rstream/base/user_copy.h"
#include "rstream/stream/actions.h"
#include "rstream/stream/counters.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/spin.h"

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
	uint64_t deadline; /* 0 until it first waits */
	bool watched; /* the socket is in an epoll set */
	bool unchecked; /* nobody has made sure that `move` can do the job, as the stream seemed cold */
	bool piecewise; /* so long that it should not wait in the kernel, where it could not upgrade */
	bool waited;
	bool ended; /* `move` has no more */
	bool diverted; /* cut short, because the rest belongs to the anchor and is not in `parts` */
};

/* Returns the count, a negative errno, -ERESTART or TRANSFER_BY_KERNEL. It drops the lock when it waits. */
long transfer_run(struct stream *stream, struct transfer *transfer);

bool transfer_may_wait(const struct stream *stream, const struct transfer *transfer);
/* Of SO_RCVTIMEO or SO_SNDTIMEO, counted from the first time that this is asked. */
uint64_t transfer_deadline(const struct stream *stream, struct transfer *transfer);

/* Copies the program's bytes into a span of the outgoing ring. False after a fault. */
static inline bool transfer_fill(struct stream *stream, uint8_t *span, const void *bytes, size_t length)
{
	if (unlikely(length >= FILLER_SHORTEST) && stream->link->ops->shared_offsets)
		return filler_copy(&stream->filler, span, bytes, length);
	return user_copy(span, bytes, length);
}

/* What follows each piece that the link has carried. */
static inline void transfer_account(struct stream *stream, enum direction direction, size_t bytes)
{
	_Atomic uint64_t *counter = direction == TX ? &stream->row->fast_sent : &stream->row->fast_received;

	check_held(&stream->lock);
	check(stream->link->written - stream->link->acked <= stream->link->window &&
	      link_unread(stream->link) <= stream->link->window);
	store_relaxed(counter, load_relaxed(counter) + bytes);
	stream->link_calls++;
	if (unlikely(stream->link->doorbells_due))
		stream_ring_peer(stream);
	if (unlikely(stream->used_at[direction] != load_relaxed(&recent_time)))
		counters_note_use(stream, direction);
	if (direction == TX)
		batch_after_publish(stream->link, &stream->metering.effort);
}

enum { TRANSFER_QUICK_LIMIT = 16 << 10, TRANSFER_ONE_WAY = 64, TRANSFER_LOOKS = 100 };

/* The common case of a write on ROUTE_LINK. False, with nothing done, for every other. */
static ALWAYS_INLINE bool transfer_quick_send(struct stream *stream, const void *bytes, size_t length)
{
	struct link *link = stream->link;
	size_t fits = length;

	if (unlikely(link->written >= link->refresh_at || link_room(link) < length))
		link->ops->refresh_tx(link);
	if (unlikely(!link_holds(link, length)))
		return false;

	uint8_t *span = link_tx_span(link, link->written, &fits);

	if (unlikely(fits < length || link->state != LINK_UP || stream->cork.on))
		return false;
	if (unlikely(!transfer_fill(stream, span, bytes, length) || !link->ops->publish(link, length)))
		return false;
	stream->reads_in_a_row = 0;
	transfer_account(stream, TX, length);
	return true;
}

/* Asking for the bytes' cache line as well lets it travel together with the offset's. */
static inline void transfer_await_briefly(struct link *link)
{
	for (int i = 0; i < TRANSFER_LOOKS && load_relaxed(link->head) == link->received; i++) {
		link_prefetch_unread(link);
		cpu_relax();
	}
	link->ops->refresh_rx(link);
}

/* The common case of a read on ROUTE_LINK. 0, with nothing done, for every other. */
static ALWAYS_INLINE size_t transfer_quick_receive(struct stream *stream, void *bytes, size_t size, bool may_wait,
						   bool alone)
{
	struct link *link = stream->link;

	if (link_unread(link) < size) {
		uint64_t known = link->received;
		bool may_spin = may_wait && !stream->anchor.nonblocking && link->head;

		if (unlikely(stream->reads_in_a_row > TRANSFER_ONE_WAY) && stream->close_behind && !link_unread(link) &&
		    may_spin)
			spin_fall_behind();
		link->ops->refresh_rx(link);
		/* With no other thread after the lock, a prompt answer is awaited right here. */
		if (!link_unread(link) && alone && may_spin && spin_is_paying())
			transfer_await_briefly(link);
		stream->close_behind = link->received - known < TRANSFER_QUICK_LIMIT &&
				       (size < TRANSFER_QUICK_LIMIT || link->received != known);
	}
	if (!link_unread(link))
		return 0;

	size_t length = least(size, link_unread(link)), fits = length;
	const uint8_t *span = link_rx_span(link, link->consumed, &fits);

	if (unlikely(!length || fits < length || length > TRANSFER_QUICK_LIMIT || link->rx_sealed))
		return 0;
	if (unlikely(!user_copy(bytes, span, length) || !link->ops->release(link, length)))
		return 0;
	stream->reads_in_a_row++;
	transfer_account(stream, RX, length);
	return length;
}
