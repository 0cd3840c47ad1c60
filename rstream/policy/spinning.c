#include "rstream/policy/spinning.h"

/*
 * A peer that was asleep needs longer to answer; without that allowance two sleepers would never both spin again. On a
 * fabric there is no knowing whether it was.
 */
enum { WAKING_ALLOWANCE = 4 };
enum { LOSSES_FORGIVEN = 3, MOST_SKIP_DOUBLINGS = 6, MOST_CROWDINGS = 9, QUEUED_RETREAT = 32 };

static const uint64_t FIRST_YIELD = 2 * MICROSECOND, YIELD_EVERY = 8 * MICROSECOND, QUICKEST_SWITCH = 500;
static const uint64_t QUEUED_YIELD = 5 * MILLISECOND, TURN = 12 * MICROSECOND;
static const uint64_t LONG_YIELD = 200 * MICROSECOND, LONGEST_RETREAT = SECOND;

bool spinning_is_allowed(struct spin_record *record, struct crowd *crowd, uint64_t now)
{
	if (record->skips) {
		record->skips -= record->skips > 1 || now >= record->skips_until;
		return false;
	}
	if (crowd_must_sleep(crowd, now) || waste_must_sleep(&record->waste, now))
		return false;
	/* A core that has stayed free for as long again is trusted a step more. */
	if (record->crowded_until && now > record->crowded_until + (LONG_YIELD << record->crowdings))
		record->crowded_until = --record->crowdings ? now : 0;
	return now >= record->crowded_until;
}

/*
 * The pause is counted in time as well as in waits. A peer that is queued on this very core, in another scheduling
 * group, does not get it by a yield; it answers as soon as we sleep, so that many waits cost less than one spin.
 */
static void run_out(struct spin_record *record, uint64_t limit, uint64_t now)
{
	record->losses = least(record->losses + 1, LOSSES_FORGIVEN + MOST_SKIP_DOUBLINGS);
	if (record->losses > LOSSES_FORGIVEN) {
		record->skips = 1U << (record->losses - LOSSES_FORGIVEN);
		record->skips_until = now + record->skips * limit;
	}
}

bool spinning_has_time(struct spin *spin, struct spin_record *record, uint64_t usual, bool on_fabric)
{
	uint64_t limit = usual * (spin->peer_waking || on_fabric ? WAKING_ALLOWANCE : 1);

	if (spin->running_at)
		waste_add_spin(&record->waste, &spin->shared, spin->now - spin->running_at);
	spin->running_at = spin->now;
	if (!spin->began) {
		spin->began = spin->now;
		spin->yield_at = spin->now + (record->sharing ? 0 : FIRST_YIELD);
	}
	if (spin->now - spin->began < limit)
		return true;
	run_out(record, limit, spin->now);
	return false;
}

uint64_t spinning_shared_yield(uint64_t system_call)
{
	return 2 * system_call + QUICKEST_SWITCH;
}

/*
 * A yield shows whether another thread wants the core. One that gives it back soon may be the peer, so the two take
 * turns; and as both stay runnable, the scheduler parts them if it has a free core. One that keeps it is better met by
 * sleeping, since a thread that wakes goes first.
 */
enum yield_verdict spinning_judge_yield(struct spin *spin, struct spin_record *record, struct crowd *crowd,
					struct crowd_round round, uint64_t after)
{
	uint64_t cost = after - spin->now;

	waste_add_yield(&record->waste, &spin->shared, record->sharing, cost);
	spin->running_at = after;
	spin->yield_at = record->sharing ? after : after + YIELD_EVERY;
	spin->turns = record->sharing ? SPIN_TURNS : 0;
	if (record->sharing && crowd_judge(crowd, round, cost, after)) {
		/* The others' turns are not this thread's spinning. */
		spin->began += cost - least(cost, TURN);
		return load_relaxed(&crowd->sleeps_until) ? YIELD_SLEEP : YIELD_SPIN_ON;
	}
	return cost < LONG_YIELD ? YIELD_SPIN_ON : YIELD_WAS_LONG;
}

bool spinning_judge_long_yield(const struct spin *spin, struct spin_record *record, long switches, uint64_t after)
{
	uint64_t cost = after - spin->now;

	if (switches == record->switches)
		return true;
	record->switches = switches;
	/* Several others took a turn each. That is no accident, and finding it out again would cost as much. */
	if (cost > QUEUED_YIELD)
		cost *= QUEUED_RETREAT;
	record->crowded_until = after + least(cost << record->crowdings, LONGEST_RETREAT);
	record->crowdings = least(record->crowdings + 1, MOST_CROWDINGS);
	return false;
}
