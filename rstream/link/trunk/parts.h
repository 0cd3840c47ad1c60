/*
 * What the files of this folder share: trunk.c makes, watches and ends trunks; send.c and receive.c move frames;
 * stream_link.c is the link that a stream sees.
 *
 * A stream's link belongs to its owner's lock, which a receiver takes for each frame.
 * Trunks come from a pool, so a stale pointer may be locked; `carrier` is then NULL, or another trunk's.
 */
#pragma once

#include <sys/queue.h>

#include "rstream/base/lock.h"
#include "rstream/base/loop.h"
#include "rstream/link/trunk/extents.h"
#include "rstream/link/trunk/trunk.h"
#include "rstream/protocol/frame.h"
#include "util/provider_controls.h"

/* A job that one thread at a time does. One that finds it taken leaves its share to the thread that has it. */
struct duty {
	struct lock lock;
	_Atomic bool wanted;
};

TAILQ_HEAD(link_queue, stream_link);

struct stream_link {
	struct link link;
	struct trunk *trunk;
	struct link_owner *owner;
	uint32_t tag;
	bool addressed;
	bool to_sweep; /* its bit is set, and it has not rested since */
	uint64_t swept; /* its traffic at the last sweep */
	uint32_t hidden; /* bytes in the incoming buffer past `received`, from frames with FRAME_MORE */

	uint32_t peer_tag;
	uint32_t reserved; /* bytes that the carrier has promised to take */
	uint64_t credited; /* the link's `consumed`, as last sent */
	bool owes_frame; /* a credit or a push has found no room */
	bool has_turn; /* its next write passes those that wait */
	bool tx_scattered; /* it has extents in the carrier's outgoing ring */
	bool marked; /* the peer has been told that it is frozen */

	/* Under the trunk's lock. */
	struct link_queue *queue;
	TAILQ_ENTRY(stream_link) in_queue;
};

/* Under the trunk's lock. */
struct trunk_output {
	struct kernel_room room; /* as last measured, less the most that the sends since then can have cost */
	size_t reserved; /* in the same measure */
	uint64_t pushed; /* of the carrier's bytes */
	uint64_t full_since; /* when a write was refused, if none has been taken since */
	struct link_queue overdue, waiting; /* the first have had a turn, and found that others had used the room */
	bool watching; /* for room */
	struct link_owner *holder; /* of the link that has extents in the outgoing ring, or NULL */
};

/* The service thread's check that the peer and the path still work, in ticks of the trunk's timer. */
struct trunk_watch {
	uint64_t told, promised; /* how far we have said that we are, and how far the peer has */
	uint64_t opened; /* as at the last tick */
	unsigned stalled_ticks, silent_ticks, ticks_since_told;
};

/* By slot. A receiver loads an owner with no lock, locks it, and then checks its link. */
struct trunk_streams {
	struct link_owner *_Atomic owners[PEER_STREAMS];
	_Atomic uint64_t to_sweep[PEER_STREAMS / 64];
	struct extents sent; /* changed with its holder's lock and the trunk's */
	struct extents received; /* changed with its holder's lock and the receiving duty */
};

struct trunk {
	struct duty receiving;
	struct lock lock; /* over `out`, the outgoing ring and key, and the carrier's refreshes */
	struct link_owner owner;
	struct job job;
	struct trunk *next_unsent;
	_Atomic bool listed; /* among the unsent */
	_Atomic bool awake; /* its timer runs, or its job is posted */

	/* Zeroed for each new trunk from here on. `carrier` is set last, and cleared under both locks. */
	struct link *_Atomic carrier;
	struct trunk_streams *streams;
	_Atomic uint32_t slots_used, links;
	_Atomic enum link_state state;
	_Atomic enum reason failure;
	_Atomic bool retired; /* a marker has found no room: its streams leave, but what comes is still read */
	_Atomic uint64_t opened; /* how much of the carrier's bytes has been delivered */
	struct link_owner *in_holder; /* the receiving duty's: of the link that has extents in the incoming ring */
	struct trunk_keys *keys; /* NULL for plain frames */
	bool durable; /* as its carrier was at the start */
	bool ended_in_order; /* the peer has died, and the streams have all that it wrote; final before `state` is */
	struct trunk_output out;

	/* The service thread's. */
	struct trunk_set *set; /* NULL once the peer has gone */
	struct trunk *next;
	struct transport transport;
	struct fabric_invitation invitation; /* its token names the trunk */
	bool ours; /* we have offered it, and connect once the peer listens */
	bool has_address, failure_told, retirement_told;
	struct timer timer;
	uint64_t began;
	struct trunk_watch watch;
};

static inline void duty_do(struct duty *duty, void (*work)(struct trunk *), struct trunk *trunk)
{
	/* Each side stores its word and then loads the other's, so the holder sees `wanted` or we get the lock. */
	duty->wanted = true;
	while (duty->wanted && lock_try(&duty->lock)) {
		duty->wanted = false;
		work(trunk);
		unlock(&duty->lock);
		atomic_thread_fence(memory_order_seq_cst);
	}
}

static inline struct stream_link *stream_link_of(struct link *link)
{
	return container_of(link, struct stream_link, link);
}

/* The link in this slot with its owner locked, or NULL. */
static inline struct stream_link *trunk_lock_slot(struct trunk *trunk, uint32_t slot)
{
	struct link_owner *owner = trunk->streams->owners[slot];

	if (!owner)
		return NULL;
	lock(owner->lock);

	struct stream_link *self = owner->on_trunk ? stream_link_of(owner->on_trunk) : NULL;

	if (self && self->trunk == trunk && self->tag % PEER_STREAMS == slot)
		return self;
	unlock(owner->lock);
	return NULL;
}

/* The link that has extents in one of the carrier's rings, with its owner locked; or NULL if it has closed. */
static inline struct stream_link *trunk_lock_holder(struct trunk *trunk, struct link_owner *owner, bool outgoing)
{
	lock(owner->lock);

	struct stream_link *self = owner->on_trunk ? stream_link_of(owner->on_trunk) : NULL;

	if (self && self->trunk == trunk && (outgoing ? self->tx_scattered : self->link.rx_scattered))
		return self;
	unlock(owner->lock);
	return NULL;
}

/* In a smaller ring, most bytes would have to be moved out again. */
static inline bool trunk_allows_extents(const struct trunk *trunk, uint32_t window)
{
	return !trunk->keys && trunk->carrier->window >= most(2 * window, LINK_WINDOW);
}

static inline struct byte_ring carrier_ring(const struct trunk *trunk, bool outgoing)
{
	const struct link *carrier = trunk->carrier;

	return (struct byte_ring){ outgoing ? carrier->tx_ring : carrier->rx_ring, carrier->window };
}

static inline struct stream_bytes stream_link_bytes(const struct link *link, bool outgoing)
{
	if (outgoing)
		return (struct stream_bytes){ { link->tx_ring, link->tx_size }, link->tx_origin, link->acked };
	return (struct stream_bytes){ { link->rx_ring, link->rx_size }, link->rx_origin, link->consumed };
}

/* Any thread: has the service thread watch the trunk for a while. */
static inline void trunk_wake(struct trunk *trunk)
{
	if (unlikely(!load_relaxed(&trunk->awake)) && !atomic_exchange(&trunk->awake, true))
		loop_post(&trunk->job);
}

/* With the trunk's lock. */
static inline struct stream_link *trunk_first_waiting(const struct trunk *trunk)
{
	return TAILQ_FIRST(&trunk->out.overdue) ?: TAILQ_FIRST(&trunk->out.waiting);
}

/* send.c, with the link's owner locked. */
size_t trunk_reserve(struct stream_link *self, size_t length);
/* Sends all of so many bytes from the link's `written` on, or none. */
bool trunk_send_bytes(struct stream_link *self, size_t length, bool staged);
/* The same for reserved bytes of the program's, which then lie only in the carrier's ring. */
bool trunk_send_directly(struct stream_link *self, const uint8_t *bytes, size_t length);
/* Moves what the link has in the carrier's outgoing ring into its own buffer. */
void trunk_gather(struct stream_link *self);
/* Sends an empty frame with the link's credit, now or when there is room. */
void trunk_send_update(struct stream_link *self, bool shows_staged);
/* When it returns, the peer cannot take our death for the end of this link's bytes. */
void trunk_send_marker(struct stream_link *self);
void trunk_withdraw(struct stream_link *self);
/* With no stream's lock: has the link with extents in the outgoing ring leave room for the others. */
void trunk_trim_holder(struct trunk *trunk, struct link_owner *holder);
/* With the trunk's lock: the holder, if it must do that; else NULL. */
struct link_owner *trunk_holder_in_the_way(const struct trunk *trunk);
/* With no stream's lock: wakes some of the streams that wait, if there is room. */
void trunk_give_turns(struct trunk *trunk);

/* receive.c, with no stream's lock. */
void trunk_receive(struct trunk *trunk);
/* Service thread only. When it returns, every frame that had reached this host is in its stream's buffer. */
void trunk_drain(struct trunk *trunk);
/* Any thread, with any lock up to the trunk's. Only the first reason counts. The next trunk_receive tells the streams.
 */
void trunk_fail(struct trunk *trunk, enum reason why);
/* With no stream's lock: has every owner look at its link. */
void trunk_tell_streams(struct trunk *trunk);

/* stream_link.c. */
struct link *stream_link_open(struct trunk *trunk, const struct link_spec *request);
/* With the owner's lock. */
bool stream_link_make_room(struct stream_link *self, size_t length);
/* With the owner's lock: gives back the buffers and the credit of one that has rested since the last sweep. */
void stream_link_sweep(struct stream_link *self);
void stream_link_mark(struct stream_link *self);

/* With the owner's lock. */
static inline void stream_link_show_hidden(struct stream_link *self)
{
	self->link.received += self->hidden;
	self->hidden = 0;
}

/* With the owner's lock, when there may soon be a buffer or a credit to give back. */
static inline void stream_link_stir(struct stream_link *self)
{
	if (unlikely(!self->to_sweep))
		stream_link_mark(self);
}
