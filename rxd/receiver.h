/* The receiving half of a flow: putting packets in order, and saying which have come. */
#pragma once

#include "rxd/segment.h"

struct receiver {
	struct heap *heap;
	struct list ready; /* in order, and waiting for the reader */
	struct list early; /* in sequence, behind a gap */
	uint32_t next;
	uint32_t window; /* packets */
	size_t capacity, ready_cost, early_cost; /* in the units of packet_cost */
	bool finished; /* nothing follows what is ready */
};

enum reception {
	RECEPTION_DROPPED, /* a duplicate, or there is no room */
	RECEPTION_KEPT,
	RECEPTION_DIRECT, /* the body is the next of the stream, and the caller takes it from the packet */
};

void receiver_init(struct receiver *receiver, struct heap *heap, size_t capacity);
/* Takes a data or finish packet. `reading` says that the caller can use the body now. */
enum reception receiver_take(struct receiver *receiver, const struct packet *packet, bool reading);
/* The next segment of the stream, which the caller destroys; or NULL. */
struct segment *receiver_read(struct receiver *receiver);
/* Returns the length of the bitmap, in which bit 0 stands for `next`. */
size_t receiver_bitmap(const struct receiver *receiver, uint8_t bitmap[BITMAP_LIMIT]);

static inline size_t receiver_room(const struct receiver *receiver)
{
	return receiver->capacity - smaller(receiver->ready_cost, receiver->capacity);
}
