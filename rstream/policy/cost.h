/* What a thread's sends and waits cost it, in the governor's units. Its next write on a trunk is charged with that. */
#pragma once

#include "rstream/base/common.h"

/* Writes on a link, and what their threads paid for them and for the waits between. */
struct write_cost {
	uint64_t writes, total;
};

/* Costs, in proportion to their measured times. A send includes its receipt; a turn is a yield to another thread. */
enum { COST_SEND = 12, COST_SLEEP = 12, COST_TURN = 4 };
/* A sleep gives the core to a process that keeps it. On the kernel the two ends overlap, and would seldom sleep. */
enum { COST_CROWDED_SLEEP = 6 * COST_SLEEP };

/* For a write, the kernel takes a send and a sleep, but a link that takes a send and a turn is already no faster. */
static inline bool cost_is_losing(struct write_cost cost)
{
	return cost.total >= cost.writes * (COST_SEND + COST_TURN - 1);
}

/* One thread's, since its last write. */
struct cost_debt {
	unsigned owed, turns_missed;
};

void cost_add(struct cost_debt *debt, unsigned cost);
/* Another process had the core for this long. Spinning is as dear as a turn while that one waits for it again. */
void cost_add_absence(struct cost_debt *debt, uint64_t time);
void cost_charge_write(struct cost_debt *debt, struct write_cost *cost);
