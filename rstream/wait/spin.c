#include "rstream/wait/spin.h"

#include <sys/resource.h>

#include "rstream/base/guard.h"
#include "rstream/base/sys.h"
#include "rstream/link/transport.h"

enum { CALLS_TIMED = 8 };

THREAD_LOCAL struct spin_record spin_record;
THREAD_LOCAL struct cost_debt spin_debt;
struct crowd spin_crowd;

static void end_turn(void)
{
	store_relaxed(&spin_crowd.turns, load_relaxed(&spin_crowd.turns) + 1);
}

bool spin_begin(struct spin *spin)
{
	bool allowed = likely(!spinning_is_in_doubt(&spin_record, &spin_crowd)) ||
		       spinning_is_allowed(&spin_record, &spin_crowd, clock_now());

	*spin = (struct spin){ .allowed = allowed && settings.spin, .peer_waking = spin_record.woke_peer };
	spin_record.waste.waits += allowed;
	spin->turns = spin_record.sharing ? SPIN_TURNS : 0;
	spin_record.woke_peer = false;
	if (!spin->allowed)
		end_turn();
	return spin->allowed;
}

static long count_switches(void)
{
	struct rusage usage = { 0 };

	sys(getrusage, RUSAGE_THREAD, &usage);
	return usage.ru_nivcsw;
}

/* The price of a system call differs tenfold between machines. */
static uint64_t shared_yield(void)
{
	static _Atomic uint64_t known;
	uint64_t call = NEVER;

	if (likely(load_relaxed(&known)))
		return load_relaxed(&known);
	for (int i = 0; i < CALLS_TIMED; i++) {
		uint64_t before = clock_now();

		count_switches();
		call = least(call, clock_now() - before);
	}
	store_relaxed(&known, spinning_shared_yield(call));
	return load_relaxed(&known);
}

static struct crowd_round yield_to_crowd(void)
{
	end_turn();

	unsigned turns = load_relaxed(&spin_crowd.turns), yielders = ++spin_crowd.yielders;

	sys(sched_yield);
	yielders = most(yielders, spin_crowd.yielders--);
	return (struct crowd_round){ load_relaxed(&spin_crowd.turns) - turns, yielders };
}

static bool yield(struct spin *spin)
{
	struct crowd_round round = yield_to_crowd();
	uint64_t after = clock_now();

	spin_record.sharing = after - spin->now >= shared_yield();
	if (spin_record.sharing && round.turns)
		cost_add(&spin_debt, COST_TURN);
	else if (spin_record.sharing)
		cost_add_absence(&spin_debt, after - spin->now);

	enum yield_verdict verdict = spinning_judge_yield(spin, &spin_record, &spin_crowd, round, after);

	if (verdict == YIELD_WAS_LONG)
		return spinning_judge_long_yield(spin, &spin_record, count_switches(), after);
	return verdict == YIELD_SPIN_ON;
}

static bool has_time_left(struct spin *spin, uint64_t deadline)
{
	spin->turns = 0;
	spin->now = clock_now();
	return !guard.interrupted && spin->now < deadline &&
	       spinning_has_time(spin, &spin_record, settings.spin * MICROSECOND, transport_driven_links);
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
	for (uint64_t until = clock_now() + SPIN_LAG; clock_now() < until;)
		cpu_relax();
}
