/* The service thread's watch over an engaged stream: everything that ends an epoch by the clock. With its lock. */
#pragma once

#include "rstream/stream/stream.h"

/* Returns when to look again. */
uint64_t patrol_attend(struct stream *stream, uint64_t now);
/* The same for a stream that is only idle, without touching its link's memory. 0 when it needs attending to. */
uint64_t patrol_glance(const struct stream *stream, uint64_t now);
/* The anchor has had an event. */
void patrol_anchor(struct stream *stream, uint32_t events);
/* Any thread: a writer has found no room. */
void patrol_starved(struct stream *stream);
