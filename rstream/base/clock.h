/* Time is the kernel's monotonic nanoseconds everywhere. */
#pragma once

#include <time.h>

#include "rstream/base/common.h"
#include "util/kernel_clock.h"

static inline uint64_t clock_now(void)
{
	struct timespec now = kernel_clock(CLOCK_MONOTONIC);

	return now.tv_sec * SECOND + now.tv_nsec;
}

static inline struct timespec clock_timespec(uint64_t time)
{
	return (struct timespec){ .tv_sec = time / SECOND, .tv_nsec = time % SECOND };
}

/* 0 for a timeout of nothing, and NEVER for none. */
static inline uint64_t clock_deadline(const struct timespec *timeout)
{
	if (!timeout || timeout->tv_sec > UINT32_MAX)
		return NEVER;
	return timeout->tv_sec || timeout->tv_nsec ? clock_now() + timeout->tv_sec * SECOND + timeout->tv_nsec : 0;
}

/* The same for poll's milliseconds, where a negative number is none. */
static inline uint64_t clock_deadline_of_poll(int timeout)
{
	if (timeout < 0)
		return NEVER;
	return timeout ? clock_now() + timeout * MILLISECOND : 0;
}

static inline bool clock_is_valid(const struct timespec *timeout)
{
	return !timeout || (timeout->tv_sec >= 0 && (uint64_t)timeout->tv_nsec < SECOND);
}

/* The time from now to the deadline, or 0 when it has passed. */
static inline uint64_t clock_left(uint64_t deadline)
{
	uint64_t now = deadline ? clock_now() : 0;

	return deadline > now ? deadline - now : 0;
}
