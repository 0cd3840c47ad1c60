/*
 * The first use of a socket after a fork, when a relative may have it on a link and must hand it back. Until then no
 * byte may be read from the anchor or written to it. A relative that is stopped does not answer. With the stream's
 * lock.
 */
#pragma once

#include "rstream/stream/transfer.h"

/* Waits for SHARE_PATIENCE at most. After false, edge-triggered watches get an edge when the relative lets go. */
bool claim_briefly(struct stream *stream);
/* Waits as the read or write would, with the lock dropped. Returns 0, or that call's negative errno or -ERESTART. */
int claim_for_transfer(struct stream *stream, struct transfer *transfer);
/* False when the shutdown would overtake the relative's bytes, and has been left to whoever next has the anchor. */
bool claim_for_shutdown(struct stream *stream, int how);
