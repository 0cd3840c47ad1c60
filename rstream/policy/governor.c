#include "rstream/policy/governor.h"

/* Calls a second. The kernel is slower, so it takes fewer there to suggest what a link must then prove. */
enum { PROMISING_RATE = 6000, PAYING_RATE = 16000 };
enum { FEWEST_CALLS = 64, MOST_WASTED = 2000 };
/* Bytes a call, from which the copies cost more than the system calls saved. */
enum { BULK_CALL = 4 << 10, SURE_BULK_CALL = 8 << 10, SURE_BULK = 1 << 20 };
/* For a write. The kernel takes a send and a sleep, but a link that takes a send and a turn is already no faster. */
enum { LOSING_COST = COST_SEND + COST_TURN - 1 };
enum { BYTES_IN_NANOSECOND = 4 };

static const uint64_t PERIOD = 200 * MILLISECOND, SHORTEST_PERIOD = 2 * MILLISECOND, MEMORY = SECOND;
static const uint64_t LONGEST_WATCH = 100 * MILLISECOND, LONG_ROUND_TRIP = 300 * MICROSECOND;
static const uint64_t LONGEST_LOSS = 500 * MILLISECOND, FIRST_BAN = 8 * SECOND, LONGEST_BAN = 512 * SECOND;

static uint64_t rate_of(const struct governor *governor, uint64_t now)
{
	return governor->calls * SECOND / most(now - governor->since, SHORTEST_PERIOD);
}

static void end_period(struct governor *governor, uint64_t now)
{
	uint64_t rate = rate_of(governor, now);

	/* A longer period holds a silence, and says nothing of how dense the calls were. */
	if (now - governor->since < 2 * PERIOD)
		governor->wasted = rate < PAYING_RATE ? governor->wasted + governor->link_calls : 0;
	if (governor->wasted >= MOST_WASTED) {
		governor->sparse = true;
		governor->bar = least(rate + rate / 2, PAYING_RATE);
		governor->wasted = governor->dense_until = 0;
	}
	governor->since = now;
	governor->calls = governor->link_calls = 0;
}

void governor_count(struct governor *governor, uint64_t calls, bool on_link, uint64_t now)
{
	/* They were made before now, and so belong to the period that may end here. */
	governor->calls += calls;
	governor->link_calls += on_link ? calls : 0;
	if (!governor->since || now - governor->since >= PERIOD)
		end_period(governor, now);
	/* A link's calls are reported in lumps, which would pass for a burst at the start of a period. */
	if (governor->link_calls && now - governor->since < PERIOD / 2)
		return;
	if (governor->calls >= FEWEST_CALLS && rate_of(governor, now) >= most(governor->bar, PROMISING_RATE)) {
		governor->dense_until = now + MEMORY;
		governor->sparse = false;
	}
}

enum reason governor_admit(const struct governor *governor, struct traffic traffic, uint64_t round_trip,
			   uint64_t watched, uint64_t now)
{
	if (round_trip >= LONG_ROUND_TRIP)
		return REASON_FAR;
	if (traffic.bytes >= most(traffic.calls, 1) * BULK_CALL)
		return REASON_BULK;
	if (now < governor->account.banned_until)
		return REASON_UNBATCHED;
	if (now < governor->dense_until)
		return REASON_NONE;
	return watched < LONGEST_WATCH ? REASON_UPGRADING : REASON_SPARSE;
}

enum reason governor_review(const struct governor *governor, struct traffic traffic)
{
	if (traffic.bytes >= SURE_BULK && traffic.bytes >= traffic.calls * SURE_BULK_CALL)
		return REASON_BULK;
	return governor->sparse ? REASON_SPARSE : REASON_NONE;
}

static void settle(struct account *account, uint64_t now)
{
	struct write_cost period = account->period;

	if (period.total < period.writes * LOSING_COST) {
		account->losing_writes = 0;
	} else {
		/* The period may have begun with a long silence. */
		if (!account->losing_writes)
			account->losing_since = now - PERIOD;
		account->losing_writes += period.writes;
	}
	if (account->losing_writes >= MOST_WASTED && now - account->losing_since >= LONGEST_LOSS) {
		account->leave_until = now + MEMORY;
		account->losing_writes = 0;
	}
	account->since = now;
	account->period = (struct write_cost){ 0 };
}

enum reason governor_charge(struct governor *governor, struct write_cost cost, uint64_t now)
{
	struct account *account = &governor->account;

	account->period.writes += cost.writes;
	account->period.total += cost.total;
	if (now - account->since >= PERIOD && account->period.writes >= FEWEST_CALLS)
		settle(account, now);
	return now < account->leave_until ? REASON_UNBATCHED : REASON_NONE;
}

void governor_ban(struct governor *governor, uint64_t now)
{
	struct account *account = &governor->account;

	if (now < account->banned_until)
		return;

	bool relapse = now < account->banned_until + LONGEST_BAN;

	account->ban_length = relapse && account->ban_length ? least(2 * account->ban_length, LONGEST_BAN) : FIRST_BAN;
	account->banned_until = now + account->ban_length;
}

uint32_t governor_window(uint64_t round_trip, uint32_t smallest, uint32_t largest)
{
	uint32_t window = smallest;

	while (window < largest && window < round_trip * BYTES_IN_NANOSECOND)
		window *= 2;
	return window;
}
