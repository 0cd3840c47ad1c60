/*
 * Carries out an epoch: gives events to its state machine (rstream/protocol/epoch.h), and does to the anchor, the link
 * and the peer what that asks for. All with the stream's lock. The stream may be cold after any call that steps.
 */
#pragma once

#include "rstream/stream/stream.h"

/* False if the descriptor has been closed past our sight, and may be another file by now. */
bool stream_has_anchor(const struct stream *stream);
/* Gives up its place among the peer's streams, if it has one. */
void stream_leave_peer(struct stream *stream);
/* Sends our notice as it stands. */
void stream_tell(struct stream *stream);

/* Takes in what the link shows, and carries out every action that is due. Does nothing unless it is engaged. */
void stream_step(struct stream *stream);
/* The same after an event. */
void stream_step_with(struct stream *stream, struct epoch_event event);
/* Only records an event; the next step acts on it. */
void stream_record(struct stream *stream, struct epoch_event event);
/* The same for the beginning of a gentle hand-back. */
void stream_record_leave(struct stream *stream, enum reason reason);
/* Records the error, if any, that a call of ours has taken off the anchor. */
void stream_save_error(struct stream *stream, long result);
/* Records an event that ends the wait for the peer, and steps. */
void stream_stop_waiting(struct stream *stream, struct epoch_event event);

/* Moves the link's bytes so far into the report. */
void stream_report(struct stream *stream);
void stream_wake_futex(_Atomic uint32_t *futex);
/* Rings the peer's doorbells that the link has found armed. */
void stream_ring_peer(struct stream *stream);

static inline struct read_plan stream_plan(const struct stream *stream)
{
	struct link_view view = link_view(stream->link);

	return epoch_plan(&stream->epoch, &view);
}
