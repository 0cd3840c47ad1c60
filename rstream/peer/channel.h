/* A control channel: whole messages over a Unix socket on this host, or sealed ones over TCP. Nothing here locks. */
#pragma once

#include "rstream/base/crypto.h"
#include "rstream/peer/remote/remote.h"
#include "rstream/protocol/message.h"
#include "rstream/protocol/seal.h"

struct sealed_message {
	struct message message;
	uint8_t tag[SEAL_TAG_SIZE]; /* sent only between hosts, where the message is encrypted */
};

struct channel_keys {
	struct seal out, in;
	struct key for_trunks;
};

enum { CHANNEL_READ_AHEAD = 32 };

struct channel {
	int fd; /* -1 once it has ended */
	struct remote_session *session; /* NULL on the same host */
	struct channel_keys *keys; /* with a session, in secret memory */
	struct sealed_message inbox, *queue;
	size_t queue_size, queue_first, queue_end, first_sent;

	/* Between hosts, one read takes many messages. */
	char ahead[CHANNEL_READ_AHEAD * sizeof(struct sealed_message)];
	size_t ahead_first, ahead_end;
	bool drained; /* the last read left nothing in the socket */
};

/* Service thread only. NULL without memory. */
struct channel_keys *channel_keys_make(const struct remote_session *session);
void channel_keys_free(struct channel_keys *keys);

/* Takes over the descriptor, and between hosts the session and its keys. */
void channel_open(struct channel *channel, int fd, struct remote_session *session, struct channel_keys *keys);
/* Frees all but the descriptor. */
void channel_free(struct channel *channel);

/* False when the queue is full. */
bool channel_queue(struct channel *channel, const struct message *message);
/* These return 0 or a negative errno. The second goes past the queue, with a descriptor. */
long channel_flush(struct channel *channel);
long channel_send_with(struct channel *channel, const struct message *message, int fd);
/* Fills `inbox`, and *fd if a descriptor came. Returns the message's size, 0 at the end, or a negative errno. */
long channel_receive(struct channel *channel, int *fd);
/* Whether a message has left the socket and is still to be received. */
bool channel_has_read_ahead(const struct channel *channel);
