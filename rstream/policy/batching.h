/*
 * When a write's frame leaves. That is at once, unless more are likely to follow: the thread is working through several
 * events, it has been writing without a pause, or other threads are about to run. Then they go when there are enough.
 */
#pragma once

#include "rstream/base/common.h"

/* The longest that a frame is held back. */
#define BATCH_BACKSTOP (180 * MICROSECOND)

enum { BATCH_FEWEST_FRAMES = 8, BATCH_MANY_STREAMS = 24 };

/* One thread's, since its last wait. */
struct batch {
	unsigned events; /* of its last wait, less the writes since */
	unsigned limit; /* frames */
	bool loaded; /* so many of its streams are busy that the next wait will find more events */
	unsigned excused; /* empty reads that need not look at the fabric, since a wait is about to */
	unsigned writes_in_a_row; /* with no pause between them */
	unsigned prompt_writes; /* so many more of those are pushed at once, since such a burst has met the timer */
	uint64_t wrote_at;
	const void *link; /* of its last write; only compared */
	uint64_t consumed; /* on that link, at that write */
};

/* Counts a write on a link whose reader is at `consumed`. Returns whether this thread is likely to write again soon. */
bool batching_expects_more(struct batch *batch, const void *link, uint64_t consumed, size_t unread, uint64_t now);
/* How many frames to wait for, while so many other threads yield, and so many have been woken and are yet to run. */
unsigned batching_enough_frames(const struct batch *batch, unsigned yielders, int threads_due);
/* A push that comes just before the timer saves a switch of threads. `backstop` is when that fires, or 0. */
bool batching_is_due(unsigned frames, uint64_t backstop, uint64_t now);

/*
 * While batches keep leaving by themselves, the timer is pushed ahead of them and never fires. That costs a system call
 * in every half of its time, where a timer that fired would cost a switch of threads. Only the first frame of a batch
 * may move it, or that could wait for ever.
 */
static inline bool batching_moves_backstop(unsigned frames, uint64_t backstop, uint64_t now)
{
	return (frames == 1 || !backstop) && backstop <= now + BATCH_BACKSTOP / 3;
}

static inline struct batch batching_for_events(unsigned events)
{
	return (struct batch){ .events = events, .limit = events / 2, .excused = events };
}

/*
 * With many busy streams a batch is a third of them, so that each end has one to work on while another is under way. It
 * is held across a wait that finds more events at once.
 */
static inline void batching_note_busy_streams(struct batch *batch, unsigned streams)
{
	if (streams >= BATCH_MANY_STREAMS && batch->events) {
		batch->loaded = true;
		batch->limit = most(batch->limit, streams / 3);
	}
}
