/*
 * What the files of this folder share: trunk.c makes, watches and ends trunks; send.c and receive.c move frames;
 * stream_link.c is the link that a stream sees.
 *
 * A stream's link belongs to its owner's lock, which a receiver takes for each frame. Its outgoing half is read by
 * whoever sends, so the fields marked "out", and the outgoing buffer's address, change under the trunk's lock too.
 * Trunks come from a pool, so a stale pointer may be locked; `carrier` is then NULL, or another trunk's.
 */
#pragma once

#include <sys/queue.h>

#include "rstream/base/lock.h"
#include "rstream/base/loop.h"
#include "rstream/link/trunk/trunk.h"
#include "rstream/protocol/frame.h"

/* A job that one thread at a time does. One that finds it taken leaves its share to the thread that has it. */
struct duty {
	struct lock lock;
	_Atomic bool wanted;
};

struct stream_link {
	struct link link;
	struct trunk *trunk;
	struct link_owner *owner;
	uint32_t tag;
	bool addressed;
	bool to_sweep; /* its bit is set, and it has not rested since */
	uint64_t swept; /* its traffic at the last sweep */
	uint32_t hidden; /* bytes in the incoming buffer past `received`, from frames with FRAME_MORE */

	/* Out. `to_send` and `to_credit` are the link's `written` and `consumed` as last queued; framed <= to_send. */
	uint32_t peer_tag;
	uint64_t framed, to_send, to_credit;
	uint64_t to_show; /* `to_send` less what is staged */
	bool queued;
	TAILQ_ENTRY(stream_link) in_backlog;
};

/* By slot. A receiver loads an owner with no lock, locks it, and then checks its link. */
struct trunk_streams {
	struct link_owner *_Atomic owners[PEER_STREAMS];
	_Atomic uint64_t to_sweep[PEER_STREAMS / 64];
};

struct trunk {
	struct duty receiving, sending;
	struct lock lock; /* over the outgoing ring up to `appended`, the backlog, and the carrier's refreshes */
	struct link_owner owner;
	struct job job;
	struct trunk *next_unsent;
	_Atomic bool listed; /* among the unsent */
	_Atomic bool awake; /* its timer runs, or its job is posted */

	/* Zeroed for each new trunk from here on. `carrier` is set last, and cleared under both duties. */
	struct link *_Atomic carrier;
	struct trunk_streams *streams;
	_Atomic uint32_t slots_used, links;
	_Atomic enum link_state state;
	_Atomic enum reason failure;

	uint64_t sent, appended; /* carrier->written <= sent <= appended <= carrier->acked + its window */
	TAILQ_HEAD(, stream_link) backlog; /* those with frames that found no room; they take turns */

	/* The service thread's. */
	struct trunk_set *set; /* NULL once the peer has gone */
	struct trunk *next;
	struct transport transport;
	struct fabric_invitation invitation; /* its token names the trunk */
	bool ours, failure_told;
	struct timer timer;
	uint64_t opened_at, told, promised, arrived;
	unsigned stalled_ticks;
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

/* Any thread: has the service thread watch the trunk for a while. */
static inline void trunk_wake(struct trunk *trunk)
{
	if (unlikely(!load_relaxed(&trunk->awake)) && !atomic_exchange(&trunk->awake, true))
		loop_post(&trunk->job);
}

/* send.c. The first two with the link's owner locked. */
void trunk_queue(struct stream_link *self);
void trunk_unqueue(struct stream_link *self);
void trunk_send(struct trunk *trunk);
void trunk_forget_unsent(void);

/* receive.c, with no stream's lock. */
void trunk_receive(struct trunk *trunk);
/* Service thread only. When it returns, every frame that had reached this host is in its stream's buffer. */
void trunk_drain(struct trunk *trunk);
/* Only the first reason counts. The next trunk_receive tells the streams. */
void trunk_fail(struct trunk *trunk, enum reason why);
/* The link in this slot with its owner locked, or NULL. */
struct stream_link *trunk_lock_slot(struct trunk *trunk, uint32_t slot);

/* stream_link.c. */
struct link *stream_link_open(struct trunk *trunk, const struct link_request *request);
/* With the owner's lock. */
bool stream_link_make_room(struct stream_link *self, size_t length);
/* With the owner's lock: gives back the buffers and the credit of one that has rested since the last sweep. */
void stream_link_sweep(struct stream_link *self);
void stream_link_mark(struct stream_link *self);
void stream_link_forget(void);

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
