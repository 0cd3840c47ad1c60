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

/* Until when no thread may spin, or 0. */
extern _Atomic uint64_t crowd_sleeps_until;

/* A thread gives up its core, to wait without a yield. */
void crowd_end_turn(void);
struct crowd_round crowd_yield(void);
unsigned crowd_yielders(void);
/* `cost` is the time that the yield took. False when something else than the crowd had the core. */
bool crowd_judge(struct crowd_round round, uint64_t cost, uint64_t now);
bool crowd_must_sleep(uint64_t now);
/* In a fork child. */
void crowd_forget(void);
