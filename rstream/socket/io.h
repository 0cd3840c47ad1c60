/* What the read and write family shares: each call is served by the stream, or made on the anchor and counted. */
#pragma once

#include "rstream/socket/table.h"
#include "rstream/stream/transfer.h"

/* Comes back as an errno when an `unchecked` transfer finds its stream engaged after all. */
enum { IO_CHECK_FIRST = -5002 };

/* A call on its way to the anchor, counted in the stream's `kernel_calls` until io_leave. */
struct passage {
	struct sock *sock; /* NULL when the call is not counted */
	enum direction direction;
	uint64_t ticket;
	size_t wanted;
	bool peeking;
};

/* True, with *result and errno as libc would set them, when the stream has served the call. Else it has a passage. */
bool io_serve(int fd, struct transfer *transfer, struct passage *passage, ssize_t *result);

static inline ssize_t io_leave(const struct passage *passage, ssize_t result)
{
	if (passage->sock && passage->direction == TX && unlikely((size_t)result != passage->wanted))
		watches_note_no_room(passage->sock);
	if (passage->sock)
		stream_leave_kernel(&passage->sock->stream, passage->direction, passage->ticket,
				    passage->peeking ? -1 : result);
	return result;
}

#define IO(fd, transfer, kernel_call)                                                                                  \
	({                                                                                                             \
		struct passage passage;                                                                                \
		ssize_t served;                                                                                        \
		io_serve(fd, transfer, &passage, &served) ? served : io_leave(&passage, kernel_call);                  \
	})
