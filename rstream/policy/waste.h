/*
 * Whether one thread's spinning takes more from other threads than sleeping would. A fair scheduler gives each runnable
 * thread an equal share, so a yield may return at once though others are queued, and a thread with little to do spins
 * its share away. Such waits still end in time, so only their cost shows it.
 */
#pragma once

#include "rstream/base/common.h"

enum { WASTE_WAITS = 64 }; /* are judged together */

/* Zeroed, it has no reason not to spin. */
struct waste {
	unsigned waits, shared_waits;
	uint64_t time; /* that those have used of the core */
	unsigned doublings;
	uint64_t sleeps_until; /* or 0 */
};

/* Each notes in `shared` whether another thread has had the core during this wait. */
void waste_add_spin(struct waste *waste, bool *shared, uint64_t time);
void waste_add_yield(struct waste *waste, bool *shared, bool switched, uint64_t time);
/* Before a wait; asked only if waste_is_in_doubt. */
bool waste_must_sleep(struct waste *waste, uint64_t now);

static inline bool waste_is_in_doubt(const struct waste *waste)
{
	return waste->waits >= WASTE_WAITS || waste->sleeps_until;
}
