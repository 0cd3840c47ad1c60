/*
 * Pushes the frames that writes have left in the kernel, when rstream/policy/batching.h says so or the thread waits. A
 * timer pushes them if the program does neither.
 *
 * Only a trunk on `sockets` batches. Its kernel sends the frames at the process's death, or 200 ms after it has
 * stopped.
 */
#pragma once

#include "rstream/link/transport.h"
#include "rstream/policy/batching.h"
#include "rstream/policy/cost.h"

extern THREAD_LOCAL struct batch batch;

/* All inside the guard; a stream's lock may be held. */
void batch_consider(const struct link *link, struct write_cost *cost);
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
static inline void batch_after_publish(const struct link *link, struct write_cost *cost)
{
	if (unlikely(transport_unsent()))
		batch_consider(link, cost);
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
		batch = batching_for_events(events);
}

/* After batch_after_wait. */
static inline void batch_note_busy_streams(unsigned streams)
{
	if (unlikely(load_relaxed(&transport_driven_links)))
		batching_note_busy_streams(&batch, streams);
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
