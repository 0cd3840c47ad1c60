/* Takes what a control channel brings to the stream that it concerns. Service thread only. */
#pragma once

#include "rstream/stream/channel.h"

/* False when the channel must end. It may take *fd, and leaves -1 there. */
bool dispatch_message(struct channel *channel, const struct message *message, size_t length, int *fd);
/* The peer will say no more. */
void dispatch_end(struct channel *channel);
