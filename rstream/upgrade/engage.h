/*
 * Begins an epoch with a peer and a link, and turns what that peer then says into events. With the stream's lock. The
 * stream may be cold after any of these.
 */
#pragma once

#include "rstream/stream/stream.h"

/* The service thread, or one that holds it and the peer. */
enum reason stream_engage(struct stream *stream, struct peer *peer, struct link *link, unsigned transport);
/* Service thread only. */
void stream_accepted(struct stream *stream, uint64_t peer_handle);
void stream_declined(struct stream *stream, unsigned reason);
void stream_hear(struct stream *stream, const struct notice *notice);
