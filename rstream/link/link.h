/*
 * A link carries both directions of one upgraded stream under a credit window: the writer may be one window ahead of
 * what the peer's application has consumed, and keeps every byte until then. Offsets count from the link's start.
 *
 * The stream copies bytes in and out of the rings itself, and calls everything here with its own lock held. No call
 * blocks, and none calls back.
 */
#pragma once

#include <string.h>

#include "rstream/base/common.h"
#include "rstream/base/limits.h"
#include "rstream/base/reason.h"
#include "rstream/base/settings.h"
#include "rstream/base/user_copy.h"
#include "rstream/protocol/link_view.h"
#include "rstream/protocol/notice.h"

/* The most that an endpoint on a fabric may use; its provider may allow less. */
struct queue_limits {
	uint16_t sends, receives, inline_size;
};

/* Few receives are enough, because writes that wait for one leave together. */
enum { LINK_SENDS = 64, LINK_RECEIVES = 32, LINK_SHORTEST_QUEUE = 8 };
enum { LINK_LONG_COPY = 8 << 10 };
/* The sizes of what is worth trying `send_directly` for. */
enum { LINK_SHORTEST_DIRECT = 32 << 10, LINK_LONGEST_DIRECT = 192 << 10 };

#define QUEUE_LIMITS_DEFAULT ((struct queue_limits){ LINK_SENDS, LINK_RECEIVES, UINT16_MAX })

/* How a link tells of bytes, room or failure that a progress call has found. It must stay valid memory for good. */
struct link_owner {
	struct lock *lock; /* what the owner holds in calls on its link; NULL for a trunk's carrier */
	void (*changed)(
		struct link_owner *owner); /* with that lock, which it releases; the link may be closed by then */
	struct link *on_trunk; /* the trunk's, under that lock */
};

struct link_spec {
	const struct transport *transport;
	const struct tuple *anchor; /* the link uses its local address, and reaches only its peer's */
	uint32_t window;
	struct link_owner *owner;
	const struct queue_limits *limits; /* for a trunk that this link opens; NULL for the default */
	struct trunk_set *trunks; /* of the peer; a trunk's carrier needs none */
};

/* Among a link's doorbells, bit N is doorbell N of the peer's waiters, and this one stands for its futex. */
#define LINK_FUTEX (UINT32_C(1) << 31)

/* When bytes were written, and when their thread had last written through the kernel. In ticks. */
struct write_time {
	uint64_t at, kernel_write;
};

struct link {
	const struct link_ops *ops;
	/* The byte at an offset is at ring[(offset - origin) & (size - 1)]. Only the link changes any of these. */
	uint8_t *tx_ring, *rx_ring;
	uint64_t tx_origin, rx_origin;
	uint32_t tx_size, rx_size; /* powers of two up to the window; 0 for no ring yet */
	uint64_t written; /* moved by publish and stage */
	uint64_t staged; /* how many of those bytes the peer is not to see yet */
	uint64_t acked; /* consumed by the peer's application, as far as is known; acked <= written <= acked + window */
	uint64_t received; /* consumed <= received <= consumed + window */
	uint64_t consumed; /* moved by release */
	uint64_t refresh_at; /* a writer that has come this far calls refresh_tx, though it has room */
	uint32_t window; /* a power of two, the same at both ends */
	enum link_state state;
	enum reason failure; /* why it is down, has frozen by itself, or will have no room again */
	uint32_t doorbells_due; /* those that publish and release have found armed, for the stream to ring */
	bool durable, tx_frozen, rx_sealed, rx_frozen; /* as in link_view */
	bool has_times; /* see ask_for_times */
	bool sends_directly; /* send_directly may succeed */
	bool rx_scattered; /* some unread bytes are not in rx_ring, and find_unread knows where */
	bool congested; /* it waits its turn on a full trunk, and has no room until its owner is told */
	/*
	 * Its frames wait in the kernel. There they may share a packet (rstream/wait/batch.h) and outlive their writer,
	 * whose death takes the link down soon after the channel, with REASON_PEER_DIED.
	 */
	bool kernel_queues;

	/* Words that the peer itself moves from `received` and from `acked`. They may be loaded with no lock. */
	const _Atomic uint64_t *head, *tail;
	/* Futexes that the two ends' threads sleep on. A waker stores 0. */
	_Atomic uint32_t *futex, *peer_futex;
};

/* Those from `grow` on may be missing. From `seal_rx` on, they and the link's words exist with `shared_offsets`. */
struct link_ops {
	size_t piece; /* the most to copy between two commits, so that the peer can work meanwhile */
	/* Both ends see the offsets themselves. Otherwise bytes arrive only while some thread drives the fabric. */
	bool shared_offsets;

	/*
	 * Sends the next `length` bytes of tx_ring, and adds them to `written`. False, with none of them sent, when the
	 * direction is frozen, the link is not up, or they were not reserved and a trunk has no room for them.
	 */
	bool (*publish)(struct link *link, size_t length);
	/*
	 * The same, but the peer sees them only with the next publish, which may be of no bytes. It has them all the
	 * same if this process dies. Fewer than a quarter of the window may stay so. A trunk's carrier lacks this.
	 */
	bool (*stage)(struct link *link, size_t length);
	/*
	 * Adds `length` to `consumed` and credits the peer, at the latest when a quarter of the window is owed. False,
	 * with nothing changed, when the peer has frozen the direction.
	 */
	bool (*release)(struct link *link, size_t length);
	/* Bring `acked`, or `received`, and `state` up to date. They make no system call. */
	void (*refresh_tx)(struct link *link);
	void (*refresh_rx)(struct link *link);
	/* Frees the link, whatever its state. */
	void (*close)(struct link *link);

	/* Makes the outgoing ring hold so many more bytes, which the window allows. False without memory. */
	bool (*grow)(struct link *link, size_t length);
	/*
	 * Returns how many of these bytes the next publish or stage has room for; 0 gives that room back. If none, the
	 * link is congested, unless the peer has taken nothing for so long that the stream should leave.
	 */
	size_t (*reserve)(struct link *link, size_t length);
	/*
	 * Publishes reserved bytes straight from the program's buffer; tx_ring has them once the direction is frozen.
	 * False, with nothing done, if it cannot.
	 */
	bool (*send_directly)(struct link *link, const void *bytes, size_t length);
	/* link_rx_span, while `rx_scattered`. */
	uint8_t *(*find_unread)(const struct link *link, uint64_t offset, size_t *length);
	/* The peer has died: adds what it had staged to `received`. Shared memory does that when it is sealed. */
	void (*take_staged)(struct link *link);
	/* Once both ends' handles are known, and before any byte. Idempotent. */
	void (*address)(struct link *link, uint64_t own_handle, uint64_t peer_handle);

	/* A faster user_copy into tx_ring, for LINK_LONG_COPY bytes or more. */
	bool (*fill)(struct link *link, uint8_t *span, const void *bytes, size_t length);

	/* These are idempotent and need no reply. freeze_rx returns where the peer's residue begins, unchecked. */
	void (*freeze_tx)(struct link *link);
	void (*seal_rx)(struct link *link);
	uint64_t (*freeze_rx)(struct link *link);
	/* Whether this end won the right to replay its frozen residue, or to read the peer's from the ring alone. */
	bool (*claim)(struct link *link, bool outgoing);
	bool (*peer_has_claimed)(struct link *link); /* the right to replay */
	/* Notices that need no service thread. Fetching is false when the peer's flags are still `known`. */
	void (*post_notice)(struct link *link, const struct notice *notice, int anchor_fd);
	bool (*fetch_notice)(struct link *link, uint32_t known, struct notice *notice);
	/* Has the peer ring this doorbell when it next writes, or has made room. */
	void (*arm)(struct link *link, bool outgoing, uint32_t doorbell);
	/* Has the peer say when it writes, from now on. */
	void (*ask_for_times)(struct link *link);
	/* When the byte at an offset was written, or the ring frozen there. It may be too early, or 0 if unknown. */
	struct write_time (*time_of)(struct link *link, uint64_t offset);
};

static inline struct link_view link_view(const struct link *link)
{
	return (struct link_view){ link->written,   link->acked,     link->received, link->consumed,
				   link->window,    link->state,     link->failure,  link->durable,
				   link->tx_frozen, link->rx_sealed, link->rx_frozen };
}

/* Whether it moves only while a thread of this process drives it. */
static inline bool link_needs_progress(const struct link *link)
{
	return link && !link->head;
}

/* Whether refresh_tx tells what the peer has consumed to the byte. Otherwise credit comes late. */
static inline bool link_has_exact_credit(const struct link *link)
{
	return link->tail;
}

/* Returns whether time_of will know. */
static inline bool link_ask_for_times(struct link *link)
{
	if (unlikely(!link->has_times) && link->ops->ask_for_times)
		link->ops->ask_for_times(link);
	return link->has_times;
}

static inline void link_freeze_tx(struct link *link)
{
	if (link->ops->freeze_tx)
		link->ops->freeze_tx(link);
	else
		link->ops->refresh_tx(link);
}

static inline bool link_claim(struct link *link, bool outgoing)
{
	return link->ops->claim ? link->ops->claim(link, outgoing) : outgoing;
}

static inline void link_post_notice(struct link *link, const struct notice *notice, int anchor_fd)
{
	if (link->ops->post_notice)
		link->ops->post_notice(link, notice, anchor_fd);
}

static inline bool link_fetch_notice(struct link *link, uint32_t known, struct notice *notice)
{
	return link->ops->fetch_notice && link->ops->fetch_notice(link, known, notice);
}

/* Copies the program's bytes into a span of the outgoing ring. False after a fault. */
static inline bool link_fill(struct link *link, uint8_t *span, const void *bytes, size_t length)
{
	if (unlikely(length >= LINK_LONG_COPY) && link->ops->fill)
		return link->ops->fill(link, span, bytes, length);
	return user_copy(span, bytes, length);
}

static inline size_t link_reserve(struct link *link, size_t length)
{
	return link->ops->reserve ? link->ops->reserve(link, length) : length;
}

static inline bool link_is_window(uint64_t window)
{
	return window >= LINK_SMALLEST_WINDOW && window <= LINK_WINDOW && !(window & (window - 1));
}

static inline size_t link_room(const struct link *link)
{
	return unlikely(link->congested) ? 0 : link->window - (link->written - link->acked);
}

static inline size_t link_unread(const struct link *link)
{
	return link->received - link->consumed;
}

/* A writer that found the window full is woken once no more than this is outstanding. */
static inline bool link_is_roomy(const struct link *link, uint64_t outstanding)
{
	return link->window - outstanding >= link->window / 3 && !link->congested;
}

static inline bool link_is_writable(const struct link *link)
{
	return link_is_roomy(link, link->written - link->acked);
}

/* Whether the outgoing ring, as it is, holds so many more bytes. */
static inline bool link_holds(const struct link *link, size_t length)
{
	return link->written - link->acked + length <= link->tx_size;
}

static inline uint8_t *link_span(uint8_t *ring, size_t size, uint64_t from_origin, size_t *length)
{
	size_t at = from_origin & (size - 1);

	*length = least(*length, size - at);
	return ring + at;
}

/* Where the byte at an offset lies. *length is cut to what follows it before the ring wraps. */
static inline uint8_t *link_tx_span(const struct link *link, uint64_t offset, size_t *length)
{
	return link_span(link->tx_ring, link->tx_size, offset - link->tx_origin, length);
}

static inline uint8_t *link_rx_span(const struct link *link, uint64_t offset, size_t *length)
{
	if (unlikely(link->rx_scattered))
		return link->ops->find_unread(link, offset, length);
	return link_span(link->rx_ring, link->rx_size, offset - link->rx_origin, length);
}

static inline void link_prefetch_unread(const struct link *link)
{
	__builtin_prefetch(link->rx_ring + ((link->consumed - link->rx_origin) & (link->rx_size - 1)));
}
