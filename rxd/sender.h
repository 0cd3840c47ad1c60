/* The sending half of a flow: segmentation, the windows, and finding out what was lost. */
#pragma once

#include "rxd/congestion.h"
#include "rxd/segment.h"

#include <sys/uio.h>

struct sender {
	struct heap *heap;
	struct congestion congestion;
	struct list unacknowledged; /* in sequence */
	struct list due;
	uint32_t first, next; /* the sequence numbers of those */
	uint32_t window; /* packets */
	size_t body_size;
	size_t cost, peer_room, peer_capacity; /* in the units of packet_cost */
	size_t in_flight, due_bytes;
	uint32_t recovery_stamp; /* losses up to here have already shrunk the window */
	bool recovering;
	bool probing; /* the next due segment goes whatever the congestion window says */
};

/* What is left of a write. */
struct unsent {
	const struct iovec *parts;
	size_t offset, length;
};

void sender_init(struct sender *sender, struct heap *heap, uint32_t first_sequence);
/* Makes as many segments as could be sent at once, up to `limit`, and returns how many. */
unsigned sender_write(struct sender *sender, struct unsent *unsent, unsigned limit);
bool sender_finish(struct sender *sender);
/* The next segment to transmit, now counted as in flight under `stamp`; or NULL. */
struct segment *sender_next(struct sender *sender, uint32_t stamp, uint64_t now);
/* Whether the packet acknowledges only what has been sent. */
bool sender_plausible(const struct sender *sender, const struct packet *packet);
/* Takes the acknowledgements of the peer's latest packet. Returns whether any was new. `stamp` is our latest. */
bool sender_acknowledge(struct sender *sender, const struct packet *packet, uint32_t stamp, uint64_t now);
/* After a timeout: repeats the oldest segment, whose acknowledgement will show what else is missing. */
void sender_probe(struct sender *sender);

static inline bool sender_idle(const struct sender *sender)
{
	return sender->first == sender->next;
}
