#include "rstream/policy/comparison.h"

enum { MOST_STREAMS = 4, FEWEST_WRITES = 32 };

/* A longer period holds a silence. */
static const uint64_t SHORTEST_PERIOD = 50 * MILLISECOND, LONGEST_PERIOD = 200 * MILLISECOND;

bool comparison_is_lost(struct comparison *comparison, uint64_t calls, struct write_cost cost, unsigned streams,
			uint64_t now)
{
	if (!comparison->since)
		return false;

	uint64_t time = now - comparison->since, rate = (calls - comparison->calls) * SECOND / most(time, 1);

	if (!comparison->kernel_rate) {
		*comparison = (struct comparison){ .since = now, .calls = calls, .kernel_rate = most(rate, 1) };
		return false;
	}
	comparison->cost.writes += cost.writes;
	comparison->cost.total += cost.total;
	if (time < SHORTEST_PERIOD)
		return false;
	comparison->since = 0;
	if (streams > MOST_STREAMS || comparison->cost.writes < FEWEST_WRITES || time >= LONGEST_PERIOD)
		return false;
	return cost_is_losing(comparison->cost) && rate < comparison->kernel_rate / 8 * 9;
}
