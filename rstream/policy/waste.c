#include "rstream/policy/waste.h"

/* A core that is shared in fewer waits would often be idle during a sleep, and an idle core is slow to wake. */
enum { FEWEST_SHARED = WASTE_WAITS / 2, MOST_DOUBLINGS = 5 };

/* What a sleep with its wake-up costs a busy core, and what a switch does. */
static const uint64_t SLEEP_TIME = 4 * MICROSECOND, SWITCH_TIME = 1500;
static const uint64_t FIRST_SLEEP = 16 * MILLISECOND;
/* Between two looks at the clock, a longer time was another thread's. */
static const uint64_t LONGEST_LOOK = 10 * MICROSECOND;

static void add_switch(struct waste *waste, bool *shared)
{
	waste->time += SWITCH_TIME;
	waste->shared_waits += !*shared;
	*shared = true;
}

void waste_add_spin(struct waste *waste, bool *shared, uint64_t time)
{
	if (time < LONGEST_LOOK)
		waste->time += time;
	else
		add_switch(waste, shared);
}

void waste_add_yield(struct waste *waste, bool *shared, bool switched, uint64_t time)
{
	if (switched)
		add_switch(waste, shared);
	else
		waste->time += time;
}

bool waste_must_sleep(struct waste *waste, uint64_t now)
{
	if (waste->waits >= WASTE_WAITS) {
		if (waste->shared_waits >= FEWEST_SHARED && waste->time > waste->waits * SLEEP_TIME) {
			waste->sleeps_until = now + (FIRST_SLEEP << waste->doublings);
			waste->doublings = least(waste->doublings + 1, MOST_DOUBLINGS);
		} else {
			waste->doublings -= waste->doublings > 0;
		}
		waste->waits = waste->shared_waits = 0;
		waste->time = 0;
	}
	if (now >= waste->sleeps_until)
		waste->sleeps_until = 0;
	return waste->sleeps_until;
}
