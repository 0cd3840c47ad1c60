/* The control channel between two processes. Channels come from a pool, and only the service thread makes or frees one.
 */
#pragma once

#include <sys/socket.h>

#include "rstream/base/lock.h"
#include "rstream/stream/loop.h"
#include "rstream/stream/message.h"
#include "rstream/stream/remote.h"

enum { CHANNEL_STREAMS = 1 << 14, CHANNEL_BELLS = 30 };

struct stream;

struct sealed_message {
	struct message message;
	uint8_t mac[REMOTE_MAC_SIZE]; /* sent only between hosts */
};

struct seat {
	struct stream *stream;
	uint32_t generation, next_free;
};

struct bell {
	int fd; /* ours, to hear it ring */
	int unsent; /* the other end, until the channel has taken it */
	int peer_fd; /* to ring the peer's bell of this number */
	bool taken;
};

struct channel {
	struct lock lock;
	_Atomic uint32_t generation;
	struct job job;

	/* Zeroed for each new channel from here on. */
	int fd; /* -1 once it has ended */
	int side; /* 0 at the end that knocked */
	struct ucred who;
	struct remote_session *session; /* NULL on the same host */
	struct tuple anchor; /* of the stream that found the other host */
	struct source source;
	struct timer timer;
	struct channel *next; /* the most recently useful comes first */
	bool broken; /* any thread may ask for its end */
	bool deaf; /* we could not keep one of the peer's bells */
	bool writing;
	_Atomic bool receiving; /* a message may have been read and not yet acted on */
	_Atomic bool silent; /* a wait for it has run out, and it has not spoken since */
	_Atomic uint32_t features; /* the peer's */

	struct seat *seats;
	size_t seats_size;
	uint32_t seats_used, first_free, streams;

	struct sealed_message inbox, *queue;
	size_t inbox_filled, queue_size, queue_first, queue_end, first_sent;

	struct mailbox *mailbox;
	struct bell bells[CHANNEL_BELLS];
};

/* Service thread only. Both take over the descriptor, and return NULL when they fail. */
struct channel *channel_open_local(int fd, const struct ucred *who, int side);
struct channel *channel_open_remote(int fd, struct remote_session *session, const struct tuple *anchor);
/* The channels that have not ended, by their `next`. */
struct channel *channel_first(void);
bool channel_none_left(void);
/* Has every channel end as soon as it has no stream and has sent everything, or at once. */
void channel_retire_all(bool at_once);
void channel_forget_all(void);

/* Gives a stream its handle, or 0. A channel outlives the streams that are seated on it. */
uint64_t channel_seat(struct channel *channel, struct stream *stream);

/* The rest is for any thread. */
void channel_unseat(struct channel *channel, uint64_t handle);
/* The caller locks the stream, and checks that it still has this handle. */
struct stream *channel_find(struct channel *channel, uint64_t handle);
/* Sends, or queues. */
void channel_send(struct channel *channel, const struct message *message);
/* Sends a message with a descriptor now, or not at all. */
bool channel_send_with(struct channel *channel, const struct message *message, int fd);
bool channel_is_clear(struct channel *channel);
/* Whether the peer has said something that is yet to be acted on. Never so for the service thread, which reads first.
 */
bool channel_has_news(struct channel *channel);
/* Whether the peer's kernel has all that was sent, and the peer will read it before it replays. */
bool channel_will_be_heard(struct channel *channel);
/* Whether the network has stopped delivering to the peer. */
bool channel_is_stalled(struct channel *channel);
/* These two with the channel's lock. */
void channel_flush(struct channel *channel);
void channel_break(struct channel *channel);

static inline uint32_t channel_seat_number(uint64_t handle)
{
	return handle % CHANNEL_STREAMS;
}
