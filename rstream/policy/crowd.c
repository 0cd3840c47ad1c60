#include "rstream/policy/crowd.h"

/* One unfair round in nine, if it goes on, sends the threads to sleep. */
enum { FEWEST_TURNS = 4, UNFAIR_WEIGHT = 8, MOST_UNFAIRNESS = 32 * UNFAIR_WEIGHT, MOST_DOUBLINGS = 6 };

static const uint64_t SHORT_TURN = 16 * MICROSECOND, LONGEST_TURN = 200 * MICROSECOND, SHORT_ROUND = 200 * MICROSECOND;
static const uint64_t FIRST_SLEEP = 250 * MILLISECOND, GOOD_SPELL = 500 * MILLISECOND;

static void send_to_sleep(struct crowd *crowd, uint64_t now)
{
	unsigned doublings = now - crowd->woke_at < GOOD_SPELL ? least(crowd->doublings + 2, MOST_DOUBLINGS) : 0;

	crowd->doublings = doublings;
	crowd->unfairness = 0;
	crowd->sleeps_until = now + (FIRST_SLEEP << doublings);
}

bool crowd_judge(struct crowd *crowd, struct crowd_round round, uint64_t cost, uint64_t now)
{
	if (round.turns < FEWEST_TURNS || cost > round.turns * LONGEST_TURN)
		return false;

	unsigned unfairness = load_relaxed(&crowd->unfairness);

	if (cost < SHORT_ROUND || (round.turns <= 3 * round.yielders && cost < round.turns * SHORT_TURN)) {
		if (unfairness)
			store_relaxed(&crowd->unfairness, unfairness - 1);
		return true;
	}
	if (load_relaxed(&crowd->sleeps_until))
		return true;
	if (unfairness >= MOST_UNFAIRNESS + UNFAIR_WEIGHT * 3 * round.yielders)
		send_to_sleep(crowd, now);
	else
		store_relaxed(&crowd->unfairness, unfairness + UNFAIR_WEIGHT);
	return true;
}

bool crowd_must_sleep(struct crowd *crowd, uint64_t now)
{
	uint64_t until = load_relaxed(&crowd->sleeps_until);

	if (until && now >= until) {
		crowd->woke_at = now;
		crowd->sleeps_until = 0;
	}
	return now < until;
}
