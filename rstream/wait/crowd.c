#include "rstream/wait/crowd.h"

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"

/* One unfair round in nine, if it goes on, sends the threads to sleep. */
enum { FEWEST_TURNS = 4, UNFAIR_WEIGHT = 8, MOST_UNFAIRNESS = 32 * UNFAIR_WEIGHT, MOST_DOUBLINGS = 6 };

static const uint64_t SHORT_TURN = 16 * MICROSECOND, LONGEST_TURN = 200 * MICROSECOND, SHORT_ROUND = 200 * MICROSECOND;
static const uint64_t FIRST_SLEEP = 250 * MILLISECOND, GOOD_SPELL = 500 * MILLISECOND;

_Atomic uint64_t crowd_sleeps_until;

static struct {
	_Alignas(64) _Atomic unsigned turns;
	_Atomic unsigned yielders, unfairness, doublings;
	_Atomic uint64_t woke_at;
} crowd;

void crowd_end_turn(void)
{
	store_relaxed(&crowd.turns, load_relaxed(&crowd.turns) + 1);
}

struct crowd_round crowd_yield(void)
{
	crowd_end_turn();

	unsigned turns = load_relaxed(&crowd.turns), yielders = ++crowd.yielders;

	sys(sched_yield);
	yielders = most(yielders, crowd.yielders--);
	return (struct crowd_round){ load_relaxed(&crowd.turns) - turns, yielders };
}

unsigned crowd_yielders(void)
{
	return load_relaxed(&crowd.yielders);
}

static void send_to_sleep(uint64_t now)
{
	unsigned doublings = now - crowd.woke_at < GOOD_SPELL ? least(crowd.doublings + 2, MOST_DOUBLINGS) : 0;

	crowd.doublings = doublings;
	crowd.unfairness = 0;
	crowd_sleeps_until = now + (FIRST_SLEEP << doublings);
}

bool crowd_judge(struct crowd_round round, uint64_t cost, uint64_t now)
{
	if (round.turns < FEWEST_TURNS || cost > round.turns * LONGEST_TURN)
		return false;

	unsigned unfairness = load_relaxed(&crowd.unfairness);

	if (cost < SHORT_ROUND || (round.turns <= 3 * round.yielders && cost < round.turns * SHORT_TURN)) {
		if (unfairness)
			store_relaxed(&crowd.unfairness, unfairness - 1);
		return true;
	}
	if (load_relaxed(&crowd_sleeps_until))
		return true;
	if (unfairness >= MOST_UNFAIRNESS + UNFAIR_WEIGHT * 3 * round.yielders)
		send_to_sleep(now);
	else
		store_relaxed(&crowd.unfairness, unfairness + UNFAIR_WEIGHT);
	return true;
}

bool crowd_must_sleep(uint64_t now)
{
	uint64_t until = load_relaxed(&crowd_sleeps_until);

	if (until && now >= until) {
		crowd.woke_at = now;
		crowd_sleeps_until = 0;
	}
	return now < until;
}

void crowd_forget(void)
{
	crowd_sleeps_until = 0;
	crowd.yielders = 0;
	crowd.unfairness = 0;
}
