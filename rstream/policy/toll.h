/* What a thread's sends and waits cost it, in the governor's units. Its next write on a trunk is charged with that. */
#pragma once

#include "rstream/base/common.h"

/* Writes on a link, and what their threads paid for them and for the waits between. */
struct effort {
	uint64_t writes, toll;
};

/* Tolls, in proportion to their measured times. A send includes its receipt; a turn is a yield to another thread. */
enum { TOLL_SEND = 12, TOLL_SLEEP = 12, TOLL_TURN = 4 };
/* A sleep gives the core to a process that keeps it. On the kernel the two ends overlap, and would seldom sleep. */
enum { TOLL_CROWDED_SLEEP = 6 * TOLL_SLEEP };

/* One thread's, since its last write. */
struct toll_debt {
	unsigned owed, turns_missed;
};

void toll_add(struct toll_debt *debt, unsigned toll);
/* Another process had the core for this long. Spinning is as dear as a turn while that one waits for it again. */
void toll_add_absence(struct toll_debt *debt, uint64_t time);
void toll_charge_write(struct toll_debt *debt, struct effort *effort);
