/* A busy stream's search for the process at its other end. Service thread only, with the stream's lock. */
#pragma once

#include "rstream/stream/channel.h"
#include "rstream/stream/stream.h"

/* Makes an attempt if one is due, and returns when the next is. */
uint64_t seek_attend(struct stream *stream, uint64_t now);
/* Lets go of everything that the search holds. */
void seek_end(struct stream *stream);
void seek_ask(struct stream *stream, struct channel *channel);
/* A message about this stream's connection. */
struct message seek_message(const struct stream *stream, enum message_type type);

/* With no lock: the seeking stream that a message is about, locked, if the sender may speak for its peer. */
struct stream *seek_find(struct channel *channel, const struct message *message);
/* With no lock: gives a reason to the searches that this channel may have been the answer to. */
void seek_blame(struct channel *channel, enum reason reason);
void seek_forget(void);
