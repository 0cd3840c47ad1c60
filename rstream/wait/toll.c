#include "rstream/wait/toll.h"

#include "rstream/base/clock.h"

/* Beyond these, the thread was kept by something else than this traffic. */
enum { MOST_TOLL = TOLL_CROWDED_SLEEP + TOLL_SEND, MOST_TURNS_MISSED = 64 };

static const uint64_t TURN_MISSED = 8 * MICROSECOND;

static THREAD_LOCAL unsigned owed, turns_missed;

void toll_add(unsigned toll)
{
	owed = least(owed + toll, MOST_TOLL);
}

void toll_add_absence(uint64_t time)
{
	turns_missed = least(turns_missed + time / TURN_MISSED, MOST_TURNS_MISSED);
}

void toll_charge_write(struct effort *effort)
{
	if (turns_missed) {
		turns_missed--;
		toll_add(TOLL_TURN);
	}
	effort->writes++;
	effort->toll += owed;
	owed = 0;
}
