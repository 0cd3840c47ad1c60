/* Takes what a peer says to the stream that it concerns. */
#pragma once

#include "rstream/peer/peer.h"

extern const struct peer_handlers dispatch_handlers;
