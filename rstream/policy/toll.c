#include "rstream/policy/toll.h"

/* Beyond these, the thread was kept by something else than this traffic. */
enum { MOST_TOLL = TOLL_CROWDED_SLEEP + TOLL_SEND, MOST_TURNS_MISSED = 64 };

static const uint64_t TURN_MISSED = 8 * MICROSECOND;

void toll_add(struct toll_debt *debt, unsigned toll)
{
	debt->owed = least(debt->owed + toll, MOST_TOLL);
}

void toll_add_absence(struct toll_debt *debt, uint64_t time)
{
	debt->turns_missed = least(debt->turns_missed + time / TURN_MISSED, MOST_TURNS_MISSED);
}

void toll_charge_write(struct toll_debt *debt, struct effort *effort)
{
	if (debt->turns_missed) {
		debt->turns_missed--;
		toll_add(debt, TOLL_TURN);
	}
	effort->writes++;
	effort->toll += debt->owed;
	debt->owed = 0;
}
