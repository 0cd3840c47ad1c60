/* For names and jitter, not for secrets. */
#pragma once

#include <sys/random.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"

static inline uint64_t random_number(void)
{
	uint64_t value = clock_now() * 0x9e3779b97f4a7c15 + sys(gettid);

	sys(getrandom, &value, sizeof value, GRND_NONBLOCK);
	return value;
}
