/* How large a stream's window on a trunk, and the trunk's rings, should be. All sizes are powers of two. */
#pragma once

#include "rstream/base/common.h"

struct sizes {
	uint32_t window, ring;
};

/* Both fill a path with this round trip, as far as `largest` allows. The window is at least the usual one. */
struct sizes sizes_for_bundled(uint64_t round_trip, uint32_t usual, uint32_t largest_window);
struct sizes sizes_for_nic(uint64_t round_trip, uint32_t usual, struct sizes largest);
/* The largest ring for a new trunk under a limit on memory, of which some is used. */
uint32_t sizes_largest_ring(uint64_t limit, uint64_t used);
