/* The streams that the service thread looks after: from their search to the end of their epoch. */
#pragma once

#include "rstream/stream/stream.h"

/* Once, before any stream. */
void service_list_start(const struct stream_owner *owner);
/* With the stream's lock, and the service acquired. */
void service_list_add(struct stream *stream);
/* The same for one that has engaged as `deferred`, without waking the thread. Many end before it comes by. */
void service_list_add_deferred(struct stream *stream);
/* The process is about to vanish while the thread runs on: tells that to the streams that are closed but linger. */
void service_list_settle_closed(void);
/* In a fork child: forgets this layer and all below it. */
void service_list_forget(void);
