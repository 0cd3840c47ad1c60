/* The two halves of a hand-back, as steps of an epoch. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* If the outgoing direction is leaving: freezes it, and puts as much of its residue into the anchor as that takes. */
void replay_send(struct stream *stream);
/* Discards from the peer's replay what the program has had, and finds out when the anchor suffices. */
void replay_receive(struct stream *stream);
