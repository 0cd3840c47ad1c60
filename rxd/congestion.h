/* The round-trip estimate and the congestion window. Times are in nanoseconds and sizes in bytes. */
#pragma once

#include "util/base/loop.h"

#define TIMEOUT_MINIMUM MILLISECOND
#define TIMEOUT_LIMIT (4 * SECOND)
#define ACK_DELAY (400 * MICROSECOND)

struct congestion {
	uint64_t round_trip, variation; /* 0 until the first sample */
	size_t window, threshold, packet_size;
	size_t credit; /* acknowledged bytes toward the next increase */
};

void congestion_init(struct congestion *congestion, size_t packet_size);
void congestion_sample(struct congestion *congestion, uint64_t round_trip);
/* The retransmission timeout, doubled `doublings` times. */
uint64_t congestion_timeout(const struct congestion *congestion, unsigned doublings);
/* The window grows no further than `useful`. */
void congestion_acknowledged(struct congestion *congestion, size_t bytes, size_t useful);
/* Once for each round trip with a loss. */
void congestion_lost(struct congestion *congestion);
/* After repeated timeouts. */
void congestion_collapse(struct congestion *congestion);
