/*
 * Bytes that only the link has, from a peer that can no longer replay them, reach the kernel this way: the anchor is
 * disconnected, connected to a listener of ours, and sent those bytes and its end. It is still the same open file, so
 * every descriptor, relative and epoll set follows. Only its port numbers change.
 */
#pragma once

#include "rstream/stream/stream.h"

/* With the stream's lock. False when the anchor's own end is still worth waiting for. Failing all else, it resets. */
bool refill_anchor(struct stream *stream);
