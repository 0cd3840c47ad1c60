/* From a busy stream to its link: the search, and the agreement on a transport. Service thread only. */
#pragma once

#include "rstream/stream/stream.h"

/* With the stream's lock: makes an attempt if one is due, or ends a search. Returns when to call again. */
uint64_t offer_serve(struct stream *stream, uint64_t now);
/* With no lock: acts on a seek, a refusal or an offer. It drops the stream's lock while libfabric loads. */
void offer_hear(struct peer *peer, const struct message *message, int fd);
void offer_decline(struct peer *peer, const struct message *message, enum reason reason);
/* For the first message of a peer that is yet to be admitted. It may take *fd. False when the channel must end. */
bool offer_admit(struct peer *peer, const struct message *message, int *fd);
