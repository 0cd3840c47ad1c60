/* What poll would say of an engaged stream, and how to wait for that to change. With the stream's lock. */
#pragma once

#include <poll.h>
#include <signal.h>

#include "rstream/stream/release.h"
#include "rstream/wait/sleep.h"
#include "rstream/wait/waiter.h"

/* The words that change when the stream's readiness may have; they can be loaded without the lock. */
struct snapshot {
	const _Atomic uint64_t *head, *tail;
	const _Atomic uint32_t *sequence;
	uint64_t head_seen, tail_seen;
	uint32_t sequence_seen;
};

/* The POLL* bits among `events`, POLLERR and POLLHUP. The stream may be cold afterwards. */
unsigned ready_events(struct stream *stream, unsigned events, struct snapshot *snapshot);
/* Has the peer ring the waiter at its next move. The caller then checks its snapshot. */
void ready_arm(struct stream *stream, unsigned events, struct waiter *waiter);

/* Waits for a read or a write, with a hold and the lock dropped. Returns 0, -EAGAIN at the deadline, -EINTR or
 * -ERESTART. */
int ready_await(struct stream *stream, enum direction direction, uint64_t deadline);

/* The link has told of a change, which may make a blocked thread run and write. */
void ready_note_news(struct stream *stream);

/* The wait of a poll: one sleep, until the snapshot changes. Returns 0 or -EINTR. */
long ready_sleep_once(struct stream *stream, unsigned events, const struct snapshot *snapshot, uint64_t deadline);

static inline bool snapshot_changed(const struct snapshot *snapshot)
{
	return *snapshot->head != snapshot->head_seen || *snapshot->sequence != snapshot->sequence_seen ||
	       *snapshot->tail != snapshot->tail_seen;
}
