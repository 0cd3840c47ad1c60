/* Whether a thread that has to wait spins first, and for how long. It learns from how its last spins ended. */
#pragma once

#include "rstream/policy/crowd.h"
#include "rstream/policy/waste.h"

/* For which a reader lets a writer that is only just ahead get further. */
#define SPIN_LAG (2 * MICROSECOND)

enum { SPIN_TURNS = 64 }; /* between looks at the clock */

struct spin {
	bool allowed, peer_waking;
	unsigned turns;
	uint64_t now; /* 0 until the spin has lasted long enough to read the clock */
	uint64_t began, yield_at;
	uint64_t running_at; /* when the thread was last known to have the core */
	bool shared; /* another thread has had the core during this wait */
};

/* One thread's. Zeroed, it has no reason not to spin. */
struct spin_record {
	unsigned losses, skips; /* spins that ran out, and waits to sit out for that */
	uint64_t skips_until; /* the last skip lasts until then */
	unsigned crowdings; /* spins that lost the core for long */
	uint64_t crowded_until;
	long switches;
	bool sharing; /* the last yield let another thread run */
	bool woke_peer; /* since the last wait */
	struct waste waste;
};

/* Asked only if spinning_is_in_doubt, so that most waits need no clock. */
bool spinning_is_allowed(struct spin_record *record, struct crowd *crowd, uint64_t now);
/* Whether it may go on at `spin->now`. `usual` is the longest spin that the user allows. */
bool spinning_has_time(struct spin *spin, struct spin_record *record, uint64_t usual, bool on_fabric);
/* A yield that takes this long let another thread run, on a machine whose quickest system call takes that long. */
uint64_t spinning_shared_yield(uint64_t system_call);

enum yield_verdict { YIELD_SPIN_ON, YIELD_SLEEP, YIELD_WAS_LONG };

/* For a yield from `spin->now` until `after`, once `record->sharing` says how it went. */
enum yield_verdict spinning_judge_yield(struct spin *spin, struct spin_record *record, struct crowd *crowd,
					struct crowd_round round, uint64_t after);
/* After YIELD_WAS_LONG, with the kernel's count of the thread's involuntary switches: whether it may spin on. */
bool spinning_judge_long_yield(const struct spin *spin, struct spin_record *record, long switches, uint64_t after);

static inline bool spinning_is_in_doubt(const struct spin_record *record, const struct crowd *crowd)
{
	return record->skips || record->crowded_until || waste_is_in_doubt(&record->waste) ||
	       load_relaxed(&crowd->sleeps_until);
}
