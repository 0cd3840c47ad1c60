/*
 * The anchor's options that the library sets for a time: for a probe, a push or a replay, or so that the process's
 * death resets the connection. The program sees and sets only its own values. With the stream's lock.
 */
#pragma once

#include <sys/socket.h>

#include "rstream/stream/stream.h"

/* No lock. */
bool borrowed_is(int level, int name);
/* getsockopt and setsockopt on a descriptor of the stream. They return 0 or a negative errno. */
long borrowed_get(struct stream *stream, int fd, int level, int name, void *value, socklen_t *length);
long borrowed_set(struct stream *stream, int fd, int level, int name, const void *value, socklen_t length);
