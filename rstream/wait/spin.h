/* Whether a thread that has to wait spins first, and for how long. It learns from how its last spins ended. */
#pragma once

#include "rstream/base/clock.h"
#include "rstream/base/settings.h"

enum { SPIN_TURNS = 64 }; /* between looks at the clock */

struct spin {
	bool allowed, peer_waking;
	unsigned turns;
	uint64_t now; /* 0 until the spin has lasted long enough to read the clock */
	uint64_t began, yield_at;
};

struct spin_record {
	unsigned losses, skips; /* spins that ran out, and waits to sit out for that */
	uint64_t skips_until; /* the last skip lasts until then */
	unsigned crowdings; /* spins that lost the core for long */
	uint64_t crowded_until;
	long switches;
	bool sharing; /* the last yield let another thread run */
	bool woke_peer; /* since the last wait */
};

extern THREAD_LOCAL struct spin_record spin_record;

/* False when spinning has not paid lately. */
bool spin_begin(struct spin *spin);
bool spin_check(struct spin *spin, uint64_t deadline);
/* As spin_again, when another thread is known to have work. */
bool spin_give_way(struct spin *spin, uint64_t deadline);
/* Lets a writer that is only just ahead get further, so that its cache lines change hands once for many messages. */
void spin_fall_behind(void);

static inline bool spin_is_paying(void)
{
	return !spin_record.losses && !spin_record.crowded_until && !spin_record.sharing && settings.spin;
}

static inline void spin_won(void)
{
	spin_record.losses -= spin_record.losses > 0;
}

/* Pauses. False when it is time to sleep. `effort` weighs a turn: 1 for a look at one word. */
static inline bool spin_again(struct spin *spin, unsigned effort, uint64_t deadline)
{
	cpu_relax();
	spin->turns += effort;
	return likely(spin->turns < SPIN_TURNS) || spin_check(spin, deadline);
}
