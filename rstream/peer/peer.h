/*
 * The process at the other end of some streams: who it is, the channel to it, the slots that name those streams, and
 * the doorbells. Peers come from a pool, so a stale pointer may be locked and its generation checked. Only the service
 * thread makes or frees one, and it outlives the streams that have slots on it.
 */
#pragma once

#include <sys/socket.h>

#include "rstream/base/limits.h"
#include "rstream/base/lock.h"
#include "rstream/base/loop.h"
#include "rstream/link/trunk/trunk.h"
#include "rstream/peer/channel.h"
#include "rstream/peer/link_requests.h"
#include "rstream/peer/meet/cpace.h"
#include "rstream/peer/pooled_links.h"
#include "rstream/peer/proof.h"
#include "rstream/peer/remote/route.h"
#include "rstream/policy/governor.h"

struct slot {
	void *owner; /* NULL when free */
	uint32_t generation, next_free;
};

struct doorbell {
	int fd; /* ours, to hear it ring */
	int unsent; /* the other end, until the channel has taken it */
	int peer_fd; /* to ring the peer's doorbell of this number */
	uint8_t rings, capacity; /* the most that its socket may hold now, and what it is sure to take */
	bool taken;
};

enum peer_kind {
	PEER_LOCAL, /* in this network namespace */
	PEER_MET, /* in the folder of FABSOCK_MEET; `name` tells who it is, and its user says nothing */
	PEER_REMOTE, /* over the network, with a key; its channel has a session */
};

struct peer {
	struct lock lock;
	_Atomic uint32_t generation;
	struct job job;

	/* Zeroed for each new peer from here on. */
	struct channel channel;
	struct source source;
	struct timer timer;
	struct peer *next; /* the most recently useful comes first */
	bool broken; /* any thread may ask for its end */
	bool writing; /* the channel has more than its socket would take */
	_Atomic bool receiving; /* a message may have been read and not yet acted on */
	_Atomic bool kept; /* a keeper (stream/keeper.h) has a copy of the channel, which must not be shut down */
	_Atomic bool silent; /* a wait for it has run out, and it has not spoken since */

	enum peer_kind kind;
	struct ucred who; /* on this host */
	/* It has proved that it holds the other end of some stream. Until then it is told nothing, and given nothing.
	 */
	bool admitted;
	bool knocked; /* our knock has been sent */
	bool ignored; /* and it has ended the channel without a word, as only another version does */
	struct proof proof; /* in this network namespace */
	struct tuple anchor; /* on another: of the stream that found it */
	struct route_signs signs; /* of its channel */
	uint16_t client_port; /* likewise */
	uint64_t kept_until; /* though it has no stream: some will ask again */
	bool apart; /* it has a key and a folder, but did not come to ours */
	struct cpace_point name;

	struct trunk_set trunks;
	struct governor governor;

	struct slot *slots;
	size_t slots_size;
	uint32_t slots_used, first_free;
	uint32_t streams; /* slots in use, and holds */
	uint64_t unused_since;
	int side; /* of the mailbox: 0 at the end that knocked */
	bool keeps_time; /* its timer is set, or its job is about to see to that */
	bool deaf; /* we could not keep one of the peer's doorbells */

	struct mailbox *mailbox;
	struct doorbell doorbells[PEER_DOORBELLS];

	struct request_table *requests;
	unsigned request_index;
	struct pooled_links pooled_links;
};

/* What the layer above does for a peer. Called on the service thread, with no lock held. */
struct peer_handlers {
	/* False when the channel must end. It may take *fd, and leaves -1 there. */
	bool (*hear)(struct peer *peer, const struct message *message, size_t length, int *fd);
	/* The peer will say no more. */
	void (*lose)(struct peer *peer);
	/* Some process has given a wrong proof at a meeting. This one may be called with a stream's lock. */
	void (*count_wrong_proof)(void);
};

extern const struct peer_handlers *peer_handlers;

/* Service thread only. Both take over the descriptor, and return NULL when they fail. */
struct peer *peer_open_local(int fd, const struct ucred *who, int side);
struct peer *peer_open_remote(int fd, struct remote_session *session, const struct tuple *anchor);
/* For a local one, which is ended unless this comes soon. False if its process or its user has too many channels. */
bool peer_admit(struct peer *peer);
/* The peers that have not ended, by their `next`. */
struct peer *peer_first(void);
bool peer_none_left(void);
/* Closes those that the peers can do without, if few are left. */
void peer_spare_descriptors(uint64_t now);
/* Has every peer end as soon as it has no stream and has been sent everything, or at once. */
void peer_retire_all(bool at_once);
/* Any thread: from now on a peer without streams is kept for a while again. */
void peer_keep_all(void);
void peer_forget_all(void);

/* The rest is for any thread. Gives a stream its handle, or 0. Any but the service thread needs a hold. */
uint64_t peer_take_slot(struct peer *peer, void *owner);
void peer_free_slot(struct peer *peer, uint64_t handle);
/* The slot's owner, which the caller locks, and then checks that it still has this handle. */
void *peer_find(struct peer *peer, uint64_t handle);
/* Sends, or queues. */
void peer_send(struct peer *peer, const struct message *message);
/* For what an exit may lose. The service thread sends such messages to another host together, as its turn ends. */
void peer_send_soon(struct peer *peer, const struct message *message);
/* Sends a message with a descriptor now, or not at all. */
bool peer_send_with(struct peer *peer, const struct message *message, int fd);
/* Whether it can take another stream now. */
bool peer_is_clear(struct peer *peer);
/* Whether its channel has ended, or will once what has come is heard. */
bool peer_is_ending(struct peer *peer);
/* Whether it has said something that is yet to be acted on. */
bool peer_has_news(struct peer *peer);
/* Whether its kernel has all that was sent, and it will read that before it replays. */
bool peer_will_hear(struct peer *peer);
/* Any thread: whether a channel on this host has ended, though the service thread may not have seen that yet. */
bool peer_has_hung_up(struct peer *peer);
/* Whether the network has stopped delivering to it. Service thread only. */
bool peer_is_unreachable(const struct peer *peer);
void peer_release(struct peer *peer);
/* The rest with the peer's lock. Keeps it from being freed until peer_release; false if it has ended. */
bool peer_hold(struct peer *peer);
/* Something has become idle, and is to be let go of in a while. */
void peer_keep_time(struct peer *peer);
void peer_flush(struct peer *peer);
void peer_break(struct peer *peer);

static inline bool peer_is_remote(const struct peer *peer)
{
	return peer->kind == PEER_REMOTE;
}

static inline uint32_t peer_slot_number(uint64_t handle)
{
	return handle % PEER_STREAMS;
}
