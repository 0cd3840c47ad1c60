#include "rstream/policy/sizes.h"

#include "rstream/base/limits.h"

/* Bytes in a nanosecond. A quarter of the window may be owed, so a NIC's is enough for about 200 Gbit/s. */
enum { BUNDLED_SPEED = 4, NIC_SPEED = 32 };
enum { SMALLEST_RING = LINK_WINDOW, SMALLEST_BUNDLED_RING = 2 * LINK_WINDOW };

static uint32_t grow(uint32_t size, uint64_t wanted, uint32_t largest)
{
	while (size < wanted && size <= largest / 2)
		size *= 2;
	return size;
}

struct sizes sizes_for_bundled(uint64_t round_trip, uint32_t usual, uint32_t largest_window)
{
	uint32_t window = grow(usual, round_trip * BUNDLED_SPEED, largest_window);

	return (struct sizes){ window, most(2 * window, SMALLEST_BUNDLED_RING) };
}

/* In a ring of four windows, a whole window can wait for its reader and need not be copied (link/trunk/extents.h). */
struct sizes sizes_for_nic(uint64_t round_trip, uint32_t usual, struct sizes largest)
{
	uint32_t window = grow(usual, round_trip * NIC_SPEED, least(largest.window, largest.ring));

	return (struct sizes){ window,
			       grow(SMALLEST_RING, 4 * (uint64_t)window, least(largest.ring, LINK_LARGEST_RING)) };
}

/* A trunk's two rings take less than a quarter of what is left, so that later peers get theirs. */
uint32_t sizes_largest_ring(uint64_t limit, uint64_t used)
{
	uint64_t left = limit - least(limit, used);

	return grow(SMALLEST_RING, left / 16, LINK_LARGEST_RING);
}
