/* The service thread's watch over an engaged stream: everything that ends an epoch by the clock. With its lock. */
#pragma once

#include "rstream/base/clock.h"
#include "rstream/stream/stream.h"

/* How long a forced hand-back waits for a silent peer before its caller goes on, and where that cannot be made safe. */
#define OVERDUE_AFTER (500 * MILLISECOND)
#define ABANDON_AFTER (5 * SECOND)
/* How long a writer whose link has failed waits for its reader's notice. */
#define READER_PATIENCE (8 * SECOND)

/* A count that moves while an engaged stream is in use. */
static inline uint64_t timers_traffic(const struct stream *stream)
{
	return stream->session.link->written + stream->session.link->consumed + stream->heat;
}

/* Returns when to look again. */
uint64_t timers_serve(struct stream *stream, uint64_t now);
/* The same for a stream that is only idle, without touching its link's memory. 0 when it needs attending to. */
uint64_t timers_skip_idle(const struct stream *stream, uint64_t now);
/* The anchor has had an event. */
void timers_anchor(struct stream *stream, uint32_t events);
/* Any thread: a writer has found no room. */
void timers_starved(struct stream *stream);
/* Any thread: ends the wait of a forced hand-back if its time is up. Returns when to call again. */
uint64_t timers_overdue(struct stream *stream, uint64_t now);
