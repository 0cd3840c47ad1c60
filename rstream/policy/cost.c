#include "rstream/policy/cost.h"

/* Beyond these, the thread was kept by something else than this traffic. */
enum { MOST_COST = COST_CROWDED_SLEEP + COST_SEND, MOST_TURNS_MISSED = 64 };

static const uint64_t TURN_MISSED = 8 * MICROSECOND;

void cost_add(struct cost_debt *debt, unsigned cost)
{
	debt->owed = least(debt->owed + cost, MOST_COST);
}

void cost_add_absence(struct cost_debt *debt, uint64_t time)
{
	debt->turns_missed = least(debt->turns_missed + time / TURN_MISSED, MOST_TURNS_MISSED);
}

void cost_charge_write(struct cost_debt *debt, struct write_cost *cost)
{
	if (debt->turns_missed) {
		debt->turns_missed--;
		cost_add(debt, COST_TURN);
	}
	cost->writes++;
	cost->total += debt->owed;
	debt->owed = 0;
}
