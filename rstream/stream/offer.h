/* Agreeing on a transport, and making its link. Service thread only, with the lock of a seeking stream. */
#pragma once

#include "rstream/stream/channel.h"
#include "rstream/stream/stream.h"

bool offer_can_leave_host(void);
/* The largest that this end can use. */
uint32_t offer_window(const struct stream *stream);
void offer_list_transports(const struct stream *stream, struct message *seek);
/* The end that connected answers a seek, and the other end an offer. Both drop the lock while libfabric loads. */
void offer_make(struct stream *stream, struct channel *channel, const struct message *seek);
void offer_take(struct stream *stream, struct channel *channel, const struct message *offer, int memory_fd);
void offer_refused(struct stream *stream, unsigned reason);
void offer_decline(struct channel *channel, const struct message *message, enum reason reason);

/* Any thread: frees a link that an offer made. */
void offer_free_link(struct link *link);
void offer_forget(void);
