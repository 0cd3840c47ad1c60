/* Bytes that only the link has, from a peer that can no longer replay them, reach the kernel by anchor_refill. */
#pragma once

#include "rstream/session/session.h"

/* An anchor that others may have read, and whose fence hides how it ends. */
struct fenced_anchor {
	int fd;
	int minimum_hops[2]; /* the program's */
	uint64_t start; /* the writer's */
	int writers_socket; /* a copy of it, or -1 */
	bool writer_connected;
};

struct fenced_anchor refill_describe(const struct session *session);
/* False when the anchor's own end is still worth waiting for. Failing all else, it resets. */
bool refill_anchor(struct session *session);
/* After the session, when the writer has gone without a replay: replays for it, or refills and resets. */
void refill_salvage(const struct fenced_anchor *anchor, struct link *link);
