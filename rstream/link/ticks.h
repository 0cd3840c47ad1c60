/*
 * Ticks put events on one host in order. They come from the processor's counter, which costs a fraction of a clock
 * reading and is the same in every time namespace. Where cores disagree on it, only the order between threads suffers.
 */
#pragma once

#include "rstream/base/clock.h"
#include "rstream/base/common.h"

struct ticks {
	uint64_t last;
	uint64_t kernel_write; /* when this thread last began to send something through a kernel socket */
};

extern THREAD_LOCAL struct ticks ticks;

static inline uint64_t ticks_read(void)
{
#if defined(__x86_64__)
	return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
	uint64_t count;

	/* The counter may be slower than a thread's events, which then need numbers in between. */
	__asm__ volatile("mrs %0, cntvct_el0" : "=r"(count));
	return count << 4;
#else
	return clock_now();
#endif
}

/* Later than any that this thread has had. */
static inline uint64_t ticks_next(void)
{
	uint64_t now = ticks_read();

	return ticks.last = most(now, ticks.last + 1);
}

static inline void ticks_note_kernel_write(void)
{
	ticks.kernel_write = ticks_next();
}
