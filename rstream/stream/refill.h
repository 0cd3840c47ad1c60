/*
 * Bytes that only the link has, from a peer that can no longer replay them, reach the kernel this way: the anchor is
 * disconnected, connected to a listener of ours, and sent those bytes and its end. It is still the same open file, so
 * every descriptor, relative and epoll set follows. The library goes on giving its old names, and the
 * kernel shows no peer at all, unless that was at the same address.
 */
#pragma once

#include "rstream/stream/stream.h"

/* With the stream's lock. False when the anchor's own end is still worth waiting for. Failing all else, it resets. */
bool refill_anchor(struct stream *stream);
/* For an anchor that others may have read, and whose fence hides how it ends: its bytes, then a reset. */
void refill_fenced(int fd, struct link *link, uint64_t start, const int minimum_hops[2]);
