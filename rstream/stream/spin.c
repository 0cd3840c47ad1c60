#include "rstream/stream/spin.h"

#include "rstream/base/guard.h"
#include "rstream/base/settings.h"
#include "rstream/base/sys.h"

enum { LOSSES_FORGIVEN = 2, MOST_DOUBLINGS = 10 };

static const uint64_t YIELD_EVERY = 4 * MICROSECOND, LONE_YIELD = 3 * MICROSECOND;

static THREAD_LOCAL struct {
	unsigned losses, skips;
} record;

bool spin_begin(struct spin *spin)
{
	*spin = (struct spin){ .allowed = !record.skips && settings.spin };
	record.skips -= record.skips > 0;
	return spin->allowed;
}

static bool lose(unsigned weight)
{
	record.losses = least(record.losses + weight, LOSSES_FORGIVEN + MOST_DOUBLINGS);
	if (record.losses > LOSSES_FORGIVEN)
		record.skips = 1U << (record.losses - LOSSES_FORGIVEN);
	return false;
}

void spin_won(void)
{
	record.losses -= record.losses > 0;
}

bool spin_check(struct spin *spin, uint64_t deadline)
{
	spin->turns = 0;
	spin->now = clock_now();
	if (guard.interrupted || spin->now >= deadline)
		return false;
	if (!spin->began) {
		spin->began = spin->now;
		spin->yield_at = spin->now + YIELD_EVERY;
	}
	if (spin->now - spin->began >= settings.spin * MICROSECOND)
		return lose(1);
	if (spin->now < spin->yield_at)
		return true;

	/* A yield that takes a while has let another thread run: this core is wanted, perhaps by the peer. */
	sys(sched_yield);
	uint64_t after = clock_now();

	spin->yield_at = after + YIELD_EVERY;
	return after - spin->now < LONE_YIELD || lose(2);
}
