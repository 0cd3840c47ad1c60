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

/* Starts a hand-back of both directions, and ends a search. */
void stream_hand_back(struct stream *stream, enum reason reason, enum urgency urgency);
/* The peer's channel has ended. */
void stream_peer_died(struct stream *stream);
/* The program has changed what selects the anchor's route. */
void stream_check_route(struct stream *stream);
/* SO_ERROR of an engaged stream, or 0 if the anchor has the answer. */
int stream_take_error(struct stream *stream);
/* No lock, no guard. `bytes` is the result of a read or write, or -1. It keeps errno. */
void stream_leave_kernel(struct stream *stream, enum direction direction, uint64_t ticket, long bytes);
