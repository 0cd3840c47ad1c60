/* What poll would say of an engaged stream, and how to wait for that to change. With the stream's lock. */
#pragma once

#include <poll.h>
#include <signal.h>

#include "rstream/stream/bell.h"
#include "rstream/stream/stream.h"

enum { READABLE = POLLIN | POLLRDNORM, WRITABLE = POLLOUT | POLLWRNORM };

/* The words that change when the stream's readiness may have; they can be loaded without the lock. */
struct glance {
	const _Atomic uint64_t *head, *tail;
	const _Atomic uint32_t *sequence;
	uint64_t head_seen, tail_seen;
	uint32_t sequence_seen;
};

/* The POLL* bits among `events`, POLLERR and POLLHUP. The stream may be cold afterwards. */
unsigned ready_events(struct stream *stream, unsigned events, struct glance *glance);
/* FIONREAD. */
uint64_t ready_bytes(struct stream *stream);
/* Has the peer ring the waiter at its next move. The caller then checks its glance. */
void ready_arm(struct stream *stream, unsigned events, struct waiter *waiter);

/* Waits for a read or a write, with a hold and the lock dropped. Returns 0, -EAGAIN at the deadline, -EINTR or
 * -ERESTART. */
int ready_await(struct stream *stream, enum direction direction, uint64_t deadline);

/* The same for poll: one sleep, until the glance changes. Returns 0 or -EINTR. */
long ready_sleep_once(struct stream *stream, unsigned events, const struct glance *glance, uint64_t deadline);

/*
 * A system call that sleeps, with no lock held and its timeout in guard.timeout. If the thread is cancelled in it,
 * `undo` runs, and the guard is left.
 */
long ready_sleep(const long call[7], uint64_t deadline, void (*undo)(void *), void *argument);
/* The same for ppoll, with room for one more entry. The caller drives the fabric afterwards. Returns 0 or an error. */
long ready_poll(struct pollfd *entries, size_t count, const sigset_t *mask, uint64_t deadline, void (*undo)(void *),
		void *argument);

static inline bool glance_changed(const struct glance *glance)
{
	return *glance->head != glance->head_seen || *glance->sequence != glance->sequence_seen ||
	       *glance->tail != glance->tail_seen;
}
