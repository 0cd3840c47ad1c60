/* What the kernel's counters would say if it carried the link's bytes too. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* A clock that costs a load: it is even, up to a tenth of a second behind, and 0 when no link has been used lately. */
extern _Atomic uint64_t recent_time;

/* A call on the link found `used_at` different from recent_time. */
void counters_note_use(struct stream *stream, enum direction direction);
/* What the link adds to SIOCOUTQ. */
uint64_t counters_queued(struct stream *stream);
/* Corrects the kernel's answer to TCP_INFO. */
void counters_add_link(struct stream *stream, void *info, size_t length);
/* When the service thread's loop has closed, or in a fork child. */
void counters_forget(void);
