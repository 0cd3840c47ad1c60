/* Runs a stream's session, and ends it. With the stream's lock. The stream may be cold after any of these. */
#pragma once

#include "rstream/stream/stream.h"

extern const struct session_owner stream_as_session_owner;

/* Takes in what the link shows, and carries out every action that is due. Does nothing unless it is engaged. */
void stream_step(struct stream *stream);
/* The same after an event. */
void stream_step_with(struct stream *stream, struct epoch_event event);
/* Records an event that ends the wait for the peer, and steps. */
void stream_stop_waiting(struct stream *stream, struct epoch_event event);
