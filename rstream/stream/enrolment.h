/* The streams that the service thread looks after: from their search to the end of their epoch. */
#pragma once

#include "rstream/stream/stream.h"

/* Once, before any stream. */
void enrolment_start(const struct stream_owner *owner);
/* With the stream's lock, and the service acquired. */
void enrolment_add(struct stream *stream);
/* The same for one that has engaged as `unwatched`, without waking the thread. Many end before it comes by. */
void enrolment_add_unwatched(struct stream *stream);
/* The process is about to vanish while the thread runs on: tells that to the streams that are closed but linger. */
void enrolment_settle_closed(void);
/* In a fork child: forgets this layer and all below it. */
void enrolment_forget(void);
