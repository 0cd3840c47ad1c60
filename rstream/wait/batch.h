/*
 * When the frames that writes have left in the kernel are pushed. That is at once, unless more are likely to follow:
 * the thread is working through several events, it has been writing without a pause, or other threads are about to run.
 * Then they go at the next wait or when there are enough. A timer pushes them if the program does neither.
 *
 * Only a trunk on `sockets` batches. Its kernel sends the frames at the process's death, or 200 ms after it has
 * stopped.
 */
#pragma once

#include "rstream/link/transport.h"
#include "rstream/wait/toll.h"

struct batch {
	unsigned events; /* of its last wait, less the writes since */
	unsigned limit; /* frames */
	bool loaded; /* so many of its streams are busy that the next wait will find more events */
	unsigned excused; /* empty reads that need not look at the fabric, since a wait is about to */
	unsigned writes_in_a_row; /* with no pause between them */
	unsigned prompt_writes; /* so many more of those are pushed at once, since such a burst has met the timer */
	uint64_t wrote_at;
	const struct link *link; /* of its last write; only compared */
	uint64_t consumed; /* on that link, at that write */
};

extern THREAD_LOCAL struct batch batch;

/* All inside the guard; a stream's lock may be held. */
void batch_consider(const struct link *link, struct effort *effort);
void batch_send_unless_followed(void);
/* A thread that waited for bytes has been given some, and has run since. */
void batch_thread_due(void);
void batch_thread_ran(void);
bool batch_has_threads_due(void);

/* Service thread only. The first: whether some thread has been working through its events since the last call. */
bool batch_was_busy(void);
bool batch_open(void);
void batch_close(void);
/* In a fork child. */
void batch_forget(void);

/* With the stream's lock. */
static inline void batch_after_publish(const struct link *link, struct effort *effort)
{
	if (unlikely(transport_unsent()))
		batch_consider(link, effort);
}

static inline void batch_before_wait(void)
{
	if (likely(!load_relaxed(&transport_driven_links)))
		return;
	batch = (struct batch){ 0 };
	if (transport_unsent())
		batch_send_unless_followed();
}

static inline void batch_after_wait(long events)
{
	if (unlikely(load_relaxed(&transport_driven_links)) && events > 1)
		batch = (struct batch){ .events = events, .limit = events / 2, .excused = events };
}

/*
 * After batch_after_wait. With many busy streams a batch is a third of them, so that each end has one to work on while
 * another is under way. It is held across a wait that finds more events at once.
 */
static inline void batch_note_busy_streams(unsigned streams)
{
	enum { MANY = 24 };

	if (unlikely(load_relaxed(&transport_driven_links)) && streams >= MANY && batch.events) {
		batch.loaded = true;
		batch.limit = most(batch.limit, streams / 3);
	}
}

/* A call that may not wait has found nothing. Returns whether it should look at the fabric, as a wait would. */
static inline bool batch_before_empty_call(void)
{
	if (batch.excused) {
		batch.excused--;
		return false;
	}
	batch_before_wait();
	return true;
}
