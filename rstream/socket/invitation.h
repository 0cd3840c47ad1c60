/* The engine's part in riomap: it carries one invitation to the proven peer of a stream. See iomap/iomap.h. */
#pragma once

#include <sys/socket.h>

#include "rstream/protocol/iomap.h"

struct stream;

/* Outside the guard. Each returns 0 or a negative errno: -EAGAIN while there is no peer, or no invitation. */
int invitation_send(int fd, const void *value, socklen_t length);
int invitation_get(int fd, void *value, const socklen_t *length);

/* With the stream's lock. */
void invitation_hear(struct stream *stream, const struct iomap_invitation *invitation);
