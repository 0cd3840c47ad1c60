/* One stay on a link: carries out what the hand-back core decides. All with the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* The words of a notice on the board in shared memory. */
enum { BOARD_FLAGS, BOARD_REASON, BOARD_START, BOARD_FROM, BOARD_TO };

/* Service thread only. */
enum reason epoch_begin(struct stream *stream, struct channel *channel, struct link *link, unsigned transport);
void epoch_accepted(struct stream *stream, uint64_t peer_handle);
void epoch_declined(struct stream *stream, unsigned reason);
void epoch_hear(struct stream *stream, const struct notice *notice);
void epoch_peer_died(struct stream *stream);
/* Nothing more is to be expected from the peer. */
void epoch_orphan(struct stream *stream, enum reason reason);
void epoch_tell(struct stream *stream);

/* Takes in what has happened and makes every move that is due. The stream may be cold afterwards. */
void epoch_step(struct stream *stream);
/* Asks for a hand-back of both directions, which the next step begins. */
void epoch_leave(struct stream *stream, enum reason reason, enum urgency urgency);
/* Gives up a link on which the peer has broken the protocol. */
void epoch_distrust(struct stream *stream);
/* Resets a connection that has lost bytes, and owes the reader the error. */
void epoch_abort(struct stream *stream);
void epoch_save_error(struct stream *stream, long result);
/* What a reason that the peer gave means at this end. */
enum reason epoch_peers_reason(unsigned reason);

void epoch_wake_futex(_Atomic uint32_t *ticket);
/* Rings the peer's bells that commits on shared memory have taken. */
void epoch_ring(struct stream *stream);

static inline bool epoch_said(const struct stream *stream, uint32_t flags)
{
	return stream->epoch.state.mine.flags & flags;
}

static inline bool epoch_heard(const struct stream *stream, uint32_t flags)
{
	return stream->epoch.state.theirs.flags & flags;
}

static inline bool epoch_is_tx_done(const struct stream *stream)
{
	return epoch_said(stream, NOTICE_REPLAYED | NOTICE_GONE);
}

/* From here on an heir could not tell what the anchor lacks or repeats. */
static inline void epoch_mark_hazard(struct stream *stream)
{
	kin_grip(&stream->kin, GRIP_HAZARD, 0);
}
