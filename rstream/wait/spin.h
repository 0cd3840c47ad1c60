/* Spins and yields, and measures how that goes for the rules in rstream/policy/spinning.h. */
#pragma once

#include "rstream/base/clock.h"
#include "rstream/base/settings.h"
#include "rstream/policy/cost.h"
#include "rstream/policy/spinning.h"

extern THREAD_LOCAL struct spin_record spin_record;
extern THREAD_LOCAL struct cost_debt spin_debt;
extern struct crowd spin_crowd;

/* False when spinning has not paid lately. */
bool spin_begin(struct spin *spin);
bool spin_check(struct spin *spin, uint64_t deadline);
/* As spin_again, when another thread is known to have work. */
bool spin_give_way(struct spin *spin, uint64_t deadline);
/* Lets a writer that is only just ahead get further, so that its cache lines change hands once for many messages. */
void spin_fall_behind(void);

static inline bool spin_is_paying(void)
{
	return !spin_record.losses && !spin_record.crowded_until && !spin_record.sharing &&
	       !spin_record.waste.sleeps_until && settings.spin;
}

static inline void spin_won(void)
{
	spin_record.losses -= spin_record.losses > 0;
}

/* Pauses. False when it is time to sleep. `weight` is that of a turn: 1 for a look at one word. */
static inline bool spin_again(struct spin *spin, unsigned weight, uint64_t deadline)
{
	cpu_relax();
	spin->turns += weight;
	return likely(spin->turns < SPIN_TURNS) || spin_check(spin, deadline);
}
