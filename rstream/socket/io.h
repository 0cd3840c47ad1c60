/* What the read and write family shares: each call is served by the stream, or made on the anchor and counted. */
#pragma once

#include "rstream/base/fault.h"
#include "rstream/socket/libc.h"
#include "rstream/socket/table.h"
#include "rstream/stream/transfer.h"

/* Comes back as an errno when an `unchecked` transfer finds its stream engaged after all. */
enum { IO_CHECK_FIRST = -5002 };

/* A call on its way to the anchor, counted in the stream's `kernel_calls` until io_leave. */
struct anchor_call {
	struct sock *sock; /* NULL when the call is not counted */
	enum direction direction;
	uint64_t ticket;
	size_t wanted;
	bool peeking;
};

/* Outside the guard, before a user_copy for a call on one of our sockets. */
static inline void io_catch_faults(void)
{
	if (unlikely(!guard.faults.caught) && !table_in_vfork_child())
		fault_catch(REAL(sigaction));
}

/* The same, and then whether the kernel could read this argument. */
static inline bool io_can_read(const void *argument, size_t size)
{
	io_catch_faults();
	return user_is_readable(argument, size);
}

/* Stores a result where the program has asked for it. Returns 0 or -EFAULT. */
static inline int io_put(void *to, const void *from, size_t size)
{
	io_catch_faults();
	return to && user_copy(to, from, size) ? 0 : -EFAULT;
}

/* True, with *result and errno as libc would set them, when the stream has served the call. Else it is the kernel's. */
bool io_serve(int fd, struct transfer *transfer, struct anchor_call *call, ssize_t *result);

static inline ssize_t io_leave(const struct anchor_call *call, ssize_t result)
{
	if (call->sock && call->direction == TX && unlikely((size_t)result != call->wanted))
		watches_note_no_room(call->sock);
	if (call->sock)
		stream_leave_kernel(&call->sock->stream, call->direction, call->ticket, call->peeking ? -1 : result);
	return result;
}

#define IO(fd, transfer, kernel_call)                                                                                  \
	({                                                                                                             \
		struct anchor_call call;                                                                               \
		ssize_t served;                                                                                        \
		io_serve(fd, transfer, &call, &served) ? served : io_leave(&call, kernel_call);                        \
	})
