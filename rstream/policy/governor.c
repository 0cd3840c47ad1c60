#include "rstream/policy/governor.h"

/* Calls a second. The kernel is slower, so it takes fewer there to suggest what a link must then prove. */
enum { PROMISING_RATE = 6000, PAYING_RATE = 16000 };
/* So many calls at once may be one round over a pool, or a paced program that catches up after a delay. */
enum { BURST = 128, FEWEST_WRITES = 64, MOST_WASTED = 2000 };
/* Bytes a call, from which the copies cost more than the system calls saved. */
enum { BULK_CALL = 4 << 10, SURE_BULK_CALL = 8 << 10, SURE_BULK = 1 << 20 };
enum { MOST_SLOW_PERIODS = 3 };

static const uint64_t PERIOD = 200 * MILLISECOND, SHORTEST_PERIOD = 2 * MILLISECOND, MEMORY = SECOND;
static const uint64_t LONGEST_WATCH = 100 * MILLISECOND, LONG_ROUND_TRIP = 300 * MICROSECOND;
static const uint64_t LONGEST_LOSS = 500 * MILLISECOND, FIRST_BAN = 8 * SECOND, LONGEST_BAN = 512 * SECOND;

static uint64_t rate_of(const struct governor *governor, uint64_t now)
{
	return governor->calls * SECOND / most(now - governor->since, SHORTEST_PERIOD);
}

static bool is_dense(const struct governor *governor, uint64_t now)
{
	return governor->calls >= BURST + most(governor->bar, PROMISING_RATE) * (now - governor->since) / SECOND;
}

static void end_period(struct governor *governor, uint64_t now)
{
	uint64_t rate = rate_of(governor, now);

	/* A longer period holds a silence, and says nothing of how dense the calls were. */
	if (now - governor->since < 2 * PERIOD)
		governor->wasted = rate < PAYING_RATE ? governor->wasted + governor->link_calls : 0;
	if (governor->wasted >= MOST_WASTED) {
		governor->sparse = true;
		/* The link may have slowed the calls, so the rate that had promised more counts too. */
		governor->bar = least(most(rate, governor->kernel_rate) * 3 / 2, PAYING_RATE);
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
	/* A link's calls are reported in lumps, which would pass for a burst at the start of a period. Nor is a burst
	   enough after a link has failed. */
	if ((governor->link_calls || governor->bar) && now - governor->since < PERIOD / 2)
		return;
	if (is_dense(governor, now)) {
		governor->dense_until = now + MEMORY;
		governor->sparse = false;
		governor->kernel_rate = governor->link_calls ? governor->kernel_rate : rate_of(governor, now);
	}
}

static bool is_bulk(struct traffic traffic)
{
	return traffic.bytes >= most(traffic.calls, 1) * BULK_CALL;
}

static bool is_surely_bulk(struct traffic traffic)
{
	return traffic.bytes >= SURE_BULK && traffic.bytes >= traffic.calls * SURE_BULK_CALL;
}

enum reason governor_admit(const struct governor *governor, struct traffic traffic, uint64_t round_trip,
			   uint64_t watched, uint64_t now)
{
	if (round_trip >= LONG_ROUND_TRIP)
		return REASON_FAR;
	if (is_bulk(traffic))
		return REASON_BULK;
	if (now < governor->account.ban.until)
		return REASON_UNBATCHED;
	if (now < governor->dense_until)
		return REASON_NONE;
	return watched < LONGEST_WATCH ? REASON_UPGRADING : REASON_SPARSE;
}

enum reason governor_review(const struct governor *governor, struct traffic traffic)
{
	if (is_surely_bulk(traffic))
		return REASON_BULK;
	return governor->sparse ? REASON_SPARSE : REASON_NONE;
}

static void settle(struct account *account, uint64_t now)
{
	struct write_cost period = account->period;

	if (!cost_is_losing(period)) {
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
	if (now - account->since >= PERIOD && account->period.writes >= FEWEST_WRITES)
		settle(account, now);
	return now < account->leave_until ? REASON_UNBATCHED : REASON_NONE;
}

static void impose(struct ban *ban, uint64_t now)
{
	if (now < ban->until)
		return;

	bool relapse = now < ban->until + LONGEST_BAN;

	ban->length = relapse && ban->length ? least(2 * ban->length, LONGEST_BAN) : FIRST_BAN;
	ban->until = now + ban->length;
}

void governor_ban(struct governor *governor, uint64_t now)
{
	impose(&governor->account.ban, now);
}

static uint64_t bytes_a_second(uint64_t bytes, uint64_t time)
{
	return bytes * (SECOND / MICROSECOND) / most(time / MICROSECOND, 1);
}

uint64_t governor_ceiling(uint64_t sealing_rate, uint32_t window, uint64_t round_trip)
{
	return most(least(sealing_rate, bytes_a_second(window, round_trip)), 1);
}

/* A link also copies, and returns credit late, so it gets no closer to its ceiling than three quarters. */
enum reason governor_admit_to_nic(const struct governor *governor, struct pace *pace, struct traffic traffic,
				  struct sample watched, uint64_t now)
{
	pace->since = now;
	if (!is_bulk(traffic))
		return REASON_NONE;
	if (now < governor->bulk_ban.until)
		return REASON_BULK;
	if (watched.time < LONGEST_WATCH)
		return REASON_UPGRADING;
	pace->kernel = bytes_a_second(watched.bytes, watched.time);
	return pace->kernel >= pace->ceiling / 4 * 3 ? REASON_BULK : REASON_NONE;
}

/* A stream that has turned to bulk on the link goes to the kernel to be measured. */
static bool is_slow(const struct pace *pace, uint64_t rate)
{
	return !pace->kernel || rate < pace->kernel / 10 * 9;
}

/* A program that has slowed down by itself looks the same, and loses nothing on the kernel. */
enum reason governor_review_on_nic(struct governor *governor, struct pace *pace, struct traffic traffic, uint64_t now)
{
	uint64_t time = now - pace->since;

	pace->period.calls += traffic.calls;
	pace->period.bytes += traffic.bytes;
	if (time < PERIOD)
		return REASON_NONE;

	uint64_t rate = bytes_a_second(pace->period.bytes, time);

	/* A longer period holds a silence. */
	if (time < 2 * PERIOD)
		pace->slow_periods = is_surely_bulk(pace->period) && is_slow(pace, rate) ? pace->slow_periods + 1 : 0;
	pace->period = (struct traffic){ 0 };
	pace->since = now;
	if (pace->slow_periods < MOST_SLOW_PERIODS)
		return REASON_NONE;
	if (pace->kernel)
		impose(&governor->bulk_ban, now);
	return REASON_BULK;
}
