/* Whether a thread that has to wait spins first, and for how long. It learns from how its last spins ended. */
#pragma once

#include "rstream/base/clock.h"
#include "rstream/base/common.h"

struct spin {
	bool allowed;
	unsigned turns;
	uint64_t now; /* 0 until the spin has lasted long enough to read the clock */
	uint64_t began, yield_at;
};

/* False when spinning has not paid lately. */
bool spin_begin(struct spin *spin);
bool spin_check(struct spin *spin, uint64_t deadline);
void spin_won(void);

/* Pauses. False when it is time to sleep. `effort` weighs a turn: 1 for a glance at one word. */
static inline bool spin_again(struct spin *spin, unsigned effort, uint64_t deadline)
{
	cpu_relax();
	spin->turns += effort;
	return likely(spin->turns < 32) || spin_check(spin, deadline);
}
