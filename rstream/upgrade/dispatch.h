/* Takes each of a peer's messages to the stream that it concerns, and locks that. Service thread only. */
#pragma once

#include "rstream/peer/peer.h"

extern const struct peer_handlers dispatch_handlers;
