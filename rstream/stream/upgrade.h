/* From a busy stream to its link: the search, and the agreement on a transport. Service thread only. */
#pragma once

#include "rstream/stream/stream.h"

/* With the lock of a seeking stream: makes an attempt if one is due, and returns when the next is. */
uint64_t upgrade_attend(struct stream *stream, uint64_t now);
/* With the stream's lock: lets go of everything that the search holds. */
void upgrade_end_search(struct stream *stream);
/* With no lock: acts on a seek, a refusal or an offer. It drops the stream's lock while libfabric loads. */
void upgrade_hear(struct peer *peer, const struct message *message, int fd);
void upgrade_decline(struct peer *peer, const struct message *message, enum reason reason);
/* For the first message of a peer that is yet to be admitted. It may take *fd. False when the channel must end. */
bool upgrade_admit(struct peer *peer, const struct message *message, int *fd);
