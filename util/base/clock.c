/* On its own, so that a test can put another clock in its place. */
#include "util/base/loop.h"

#include "util/kernel_clock.h"

uint64_t loop_now(void)
{
	struct timespec now = kernel_clock(CLOCK_MONOTONIC);

	return now.tv_sec * SECOND + now.tv_nsec;
}
