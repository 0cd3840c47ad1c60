/* Reading and writing a stream that is, or may come to be, on a link. With the stream's lock. */
#pragma once

#include "rstream/stream/release.h"
#include "rstream/stream/usage.h"
#include "rstream/wait/spin.h"

/* Returns the count, a negative errno, -ERESTART or TRANSFER_BY_KERNEL. It drops the lock when it waits. */
long transfer_run(struct stream *stream, struct transfer *transfer);

bool transfer_may_wait(const struct stream *stream, const struct transfer *transfer);
/* Of SO_RCVTIMEO or SO_SNDTIMEO, counted from the first time that this is asked. */
uint64_t transfer_deadline(const struct stream *stream, struct transfer *transfer);

enum { TRANSFER_ONE_WAY = 64, TRANSFER_LOOKS = 100 };

/* The common case of a write on ROUTE_LINK. False, with nothing done, for every other. */
static ALWAYS_INLINE bool transfer_quick_send(struct stream *stream, const void *bytes, size_t length)
{
	if (!session_send_quickly(&stream->session, bytes, length))
		return false;
	usage_note_piece(stream, TX, length);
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
	struct link *link = stream->session.link;

	if (link_unread(link) < size) {
		uint64_t known = link->received;
		bool may_spin = may_wait && !stream->anchor.nonblocking && !link_needs_progress(link);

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

	size_t length = session_receive_quickly(&stream->session, bytes, size);

	if (length)
		usage_note_piece(stream, RX, length);
	return length;
}
