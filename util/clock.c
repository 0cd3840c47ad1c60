/* On its own, so that a test can put another clock in its place. */
#include "util/loop.h"

#include <time.h>

uint64_t loop_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * SECOND + now.tv_nsec;
}
