#include "rstream/wait/spin.h"

#include <sys/resource.h>

#include "rstream/base/guard.h"
#include "rstream/base/settings.h"
#include "rstream/base/sys.h"
#include "rstream/wait/crowd.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/toll.h"

/*
 * A peer that was asleep needs longer to answer; without that allowance two sleepers would never both spin again. On a
 * fabric there is no knowing whether it was.
 */
enum { WAKING_ALLOWANCE = 4 };
enum { LOSSES_FORGIVEN = 3, MOST_SKIP_DOUBLINGS = 6, MOST_CROWDINGS = 9, QUEUED_RETREAT = 32 };
enum { CALLS_TIMED = 8 };

static const uint64_t FIRST_YIELD = 2 * MICROSECOND, YIELD_EVERY = 8 * MICROSECOND, QUICKEST_SWITCH = 500;
static const uint64_t QUEUED_YIELD = 5 * MILLISECOND, TURN = 12 * MICROSECOND;
static const uint64_t LONG_YIELD = 200 * MICROSECOND, LONGEST_RETREAT = SECOND, BATCH_TIME = 2 * MICROSECOND;

THREAD_LOCAL struct spin_record spin_record;

static bool is_crowded(void)
{
	if (unlikely(load_relaxed(&crowd_sleeps_until)) && crowd_must_sleep(clock_now()))
		return true;
	if (likely(!spin_record.crowded_until))
		return false;

	uint64_t now = clock_now();

	/* A core that has stayed free for as long again is trusted a step more. */
	if (now > spin_record.crowded_until + (LONG_YIELD << spin_record.crowdings))
		spin_record.crowded_until = --spin_record.crowdings ? now : 0;
	return now < spin_record.crowded_until;
}

static bool sits_out(void)
{
	if (likely(!spin_record.skips))
		return false;
	if (spin_record.skips > 1 || clock_now() >= spin_record.skips_until)
		spin_record.skips--;
	return true;
}

bool spin_begin(struct spin *spin)
{
	*spin = (struct spin){ !sits_out() && settings.spin && !is_crowded(), spin_record.woke_peer, 0, 0, 0, 0 };
	spin->turns = spin_record.sharing ? SPIN_TURNS : 0;
	spin_record.woke_peer = false;
	if (!spin->allowed)
		crowd_end_turn();
	return spin->allowed;
}

static uint64_t spin_limit(const struct spin *spin)
{
	return settings.spin * MICROSECOND * (spin->peer_waking || transport_driven_links ? WAKING_ALLOWANCE : 1);
}

/*
 * The pause is counted in time as well as in waits. A peer that is queued on this very core, in another scheduling
 * group, does not get it by a yield; it answers as soon as we sleep, so that many waits cost less than one spin.
 */
static bool run_out(const struct spin *spin)
{
	spin_record.losses = least(spin_record.losses + 1, LOSSES_FORGIVEN + MOST_SKIP_DOUBLINGS);
	if (spin_record.losses > LOSSES_FORGIVEN) {
		spin_record.skips = 1U << (spin_record.losses - LOSSES_FORGIVEN);
		spin_record.skips_until = spin->now + spin_record.skips * spin_limit(spin);
	}
	return false;
}

static bool was_switched_out(void)
{
	struct rusage usage = { 0 };
	long before = spin_record.switches;

	sys(getrusage, RUSAGE_THREAD, &usage);
	spin_record.switches = usage.ru_nivcsw;
	return usage.ru_nivcsw != before;
}

/* A yield that takes this long let another thread run. The price of a system call differs tenfold between machines. */
static uint64_t shared_yield(void)
{
	static _Atomic uint64_t known;
	uint64_t call = NEVER;

	if (likely(load_relaxed(&known)))
		return load_relaxed(&known);
	for (int i = 0; i < CALLS_TIMED; i++) {
		struct rusage usage;
		uint64_t before = clock_now();

		sys(getrusage, RUSAGE_THREAD, &usage);
		call = least(call, clock_now() - before);
	}
	store_relaxed(&known, 2 * call + QUICKEST_SWITCH);
	return load_relaxed(&known);
}

static void retreat(uint64_t now, uint64_t cost)
{
	/* Several others took a turn each. That is no accident, and finding it out again would cost as much. */
	if (cost > QUEUED_YIELD)
		cost *= QUEUED_RETREAT;
	spin_record.crowded_until = now + least(cost << spin_record.crowdings, LONGEST_RETREAT);
	spin_record.crowdings = least(spin_record.crowdings + 1, MOST_CROWDINGS);
}

/*
 * A yield shows whether another thread wants the core. One that gives it back soon may be the peer, so the two take
 * turns; and as both stay runnable, the scheduler parts them if it has a free core. One that keeps it is better met by
 * sleeping, since a thread that wakes goes first.
 */
static bool yield(struct spin *spin)
{
	struct crowd_round round = crowd_yield();
	uint64_t after = clock_now(), cost = after - spin->now;

	spin_record.sharing = cost >= shared_yield();
	if (spin_record.sharing && round.turns)
		toll_add(TOLL_TURN);
	else if (spin_record.sharing)
		toll_add_absence(cost);
	spin->yield_at = spin_record.sharing ? after : after + YIELD_EVERY;
	spin->turns = spin_record.sharing ? SPIN_TURNS : 0;
	if (spin_record.sharing && crowd_judge(round, cost, after)) {
		/* The others' turns are not this thread's spinning. */
		spin->began += cost - least(cost, TURN);
		return !load_relaxed(&crowd_sleeps_until);
	}
	if (cost < LONG_YIELD || !was_switched_out())
		return true;
	retreat(after, cost);
	return false;
}

static bool has_time_left(struct spin *spin, uint64_t deadline)
{
	spin->turns = 0;
	spin->now = clock_now();
	if (guard.interrupted || spin->now >= deadline)
		return false;
	if (!spin->began) {
		spin->began = spin->now;
		spin->yield_at = spin->now + (spin_record.sharing ? 0 : FIRST_YIELD);
	}
	return spin->now - spin->began < spin_limit(spin) || run_out(spin);
}

bool spin_check(struct spin *spin, uint64_t deadline)
{
	return has_time_left(spin, deadline) && (spin->now < spin->yield_at || yield(spin));
}

bool spin_give_way(struct spin *spin, uint64_t deadline)
{
	return has_time_left(spin, deadline) && yield(spin);
}

void spin_fall_behind(void)
{
	if (!spin_is_paying())
		return;
	for (uint64_t until = clock_now() + BATCH_TIME; clock_now() < until;)
		cpu_relax();
}
