/*
 * A process with more waiting threads than cores. While they all yield, each gets one short turn in every round, which
 * is fair and costs half of what sleeping does. But the scheduler puts a thread that yields far behind those that
 * sleep, so a mixture starves some. Hence the threads stop spinning together, and try again together.
 *
 * Updates that are lost to another thread do no harm.
 */
#pragma once

#include "rstream/base/common.h"

/* What went on in the process during one yield. */
struct crowd_round {
	unsigned turns; /* that other threads ended */
	unsigned yielders;
};

struct crowd {
	_Atomic uint64_t sleeps_until; /* no thread may spin until then; or 0 */
	/* Every wait loads the first, so it stays clear of the cache line that every yield writes. */
	struct {
		_Alignas(64) _Atomic unsigned turns;
		_Atomic unsigned yielders, unfairness, doublings;
		_Atomic uint64_t woke_at;
	};
};

/* `cost` is the time that the yield took. False when something else than the crowd had the core. */
bool crowd_judge(struct crowd *crowd, struct crowd_round round, uint64_t cost, uint64_t now);
bool crowd_must_sleep(struct crowd *crowd, uint64_t now);
