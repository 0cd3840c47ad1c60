/* Sets of signals as the kernel has them: one word, with signal 1 in bit 0. */
#pragma once

#include <signal.h>
#include <stdint.h>
#include <string.h>

#include "rstream/base/sys.h"

static inline uint64_t mask_bit(int number)
{
	return UINT64_C(1) << (number - 1);
}

static inline uint64_t mask_of(const sigset_t *set)
{
	uint64_t mask;

	memcpy(&mask, set, sizeof mask);
	return mask;
}

/* Writes one word only, which is all that a signal's frame has. */
static inline void mask_store(sigset_t *set, uint64_t mask)
{
	memcpy(set, &mask, sizeof mask);
}

/* Sets the thread's mask, and returns the one before. */
static inline uint64_t mask_exchange(uint64_t mask)
{
	uint64_t before = 0;

	sys(rt_sigprocmask, SIG_SETMASK, &mask, &before, sizeof mask);
	return before;
}
