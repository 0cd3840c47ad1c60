#include "rstream/policy/lifetimes.h"

#include "rstream/base/clock.h"

/* A pooled link costs about as much as this many calls in the kernel, and a life must be longer for it to pay. */
enum { POOLED_COST = 8, PAYING_LIFE = 24, LONGEST_LIFE = 64, LIVES_WEIGHED = 8, FEWEST_LIVES = 4 };
enum { BUSY_CALLS = 256 };
enum { AT_ONCE = 1, EARLY = 4, RELUCTANT = 64 };
/* A server must still be searching when each of its clients has grown busy, which takes them longer. */
enum { SEARCHES_PER_HALVING = 8, MOST_HALVINGS = 10 };
enum { WASTE_COST = 64, TOO_MUCH_WASTE = 2 * WASTE_COST, MOST_WASTE = 4 * WASTE_COST, USE_REFUND = 8 };

enum { REMOTE_PAYING_LIFE = 640, PAYING_LIFE_IN_BATCHES = 320, REMOTE_LONGEST_LIFE = 4 * REMOTE_PAYING_LIFE };
enum { BATCHING_OVERLAP = 12, LARGEST_OVERLAP = 4 * BATCHING_OVERLAP, MOST_MISSES = 64, RETRY_ONE_IN = 31 };

static const uint64_t MEMORY_SPAN = 5 * SECOND;

struct history *services_find(struct services *services, const struct tuple *tuple, bool connector)
{
	struct service wanted = { .port = connector ? tuple->peer_port : tuple->local_port, .connector = connector };
	struct service *oldest = services->entries;

	if (tuple_is_local(tuple))
		wanted.address = connector ? tuple->peer : tuple->local;
	for (struct service *service = oldest; service < services->entries + MOST_SERVICES; service++) {
		if (service->port == wanted.port && service->connector == connector &&
		    IN6_ARE_ADDR_EQUAL(&service->address, &wanted.address))
			return &service->history;
		if (service->history.heard_at < oldest->history.heard_at)
			oldest = service;
	}
	*oldest = wanted;
	return &oldest->history;
}

static bool is_stale(const struct history *history, uint64_t now)
{
	return now > history->heard_at + MEMORY_SPAN;
}

static uint16_t less(uint16_t value, uint16_t amount)
{
	return value - least(value, amount);
}

/* Each few searches halve the share of connections that get one. Those are among the ones that had one before. */
static bool is_drawn(const struct history *history, uint32_t ports)
{
	unsigned halvings = history->searches / SEARCHES_PER_HALVING;

	return (uint64_t)(ports * UINT32_C(2654435761)) << halvings >> 32 == 0;
}

struct thresholds history_thresholds(const struct history *history, uint32_t ports, uint64_t now)
{
	struct thresholds when = { THRESHOLD_NEVER, AT_ONCE, THRESHOLD_NEVER };
	bool knows_lives = history->lives >= FEWEST_LIVES;

	if (is_stale(history, now))
		return when;
	if (history->waste >= TOO_MUCH_WASTE)
		when.answer = RELUCTANT;
	if (history->calls < BUSY_CALLS)
		return when;
	if (knows_lives && history->life_sum < PAYING_LIFE * history->lives) {
		when.ask = RELUCTANT;
		return when;
	}
	when.ask = knows_lives ? AT_ONCE : FIRST_COUNT;
	if (is_drawn(history, ports) && when.answer == AT_ONCE)
		when.search = knows_lives ? EARLY : FIRST_COUNT;
	return when;
}

void history_add_calls(struct history *history, uint64_t calls, uint64_t now)
{
	if (is_stale(history, now))
		*history = (struct history){ 0 };
	history->heard_at = now;
	history->calls = least(history->calls + least(calls, LONGEST_LIFE), BUSY_CALLS);
}

void history_add_search(struct history *history)
{
	history->searches = least(history->searches + 1, SEARCHES_PER_HALVING * MOST_HALVINGS);
}

void history_add_new_peer(struct history *history)
{
	history->searches = 0;
}

void history_add_life(struct history *history, uint64_t calls, uint64_t on_link, bool took_pooled_link)
{
	if (history->lives == LIVES_WEIGHED)
		history->life_sum -= history->life_sum / LIVES_WEIGHED;
	else
		history->lives++;
	history->life_sum += least(calls, LONGEST_LIFE);
	if (took_pooled_link && on_link < POOLED_COST)
		history->waste = least(history->waste + WASTE_COST, MOST_WASTE);
	else
		history->waste = less(history->waste, took_pooled_link ? USE_REFUND : 1);
}

/* The peer may see less overlap, as each of many clients does. Both ends then draw the same few streams to try. */
static bool pays_in_batches(const struct history *history, const struct remote_life *life)
{
	return life->on_trunk && history->life >= PAYING_LIFE_IN_BATCHES && history->overlap >= BATCHING_OVERLAP &&
	       (history->misses < MOST_MISSES || life->ports % RETRY_ONE_IN == 0);
}

bool history_postpones(const struct history *history, const struct remote_life *busy)
{
	return history->life < REMOTE_PAYING_LIFE && busy->calls < 2UL * history->life &&
	       !pays_in_batches(history, busy);
}

bool history_hastens(const struct history *history, const struct remote_life *young)
{
	return history->life >= 2 * REMOTE_PAYING_LIFE || pays_in_batches(history, young);
}

static uint32_t averaged(uint32_t average, uint32_t value)
{
	return (3 * (average ?: value) + value + 2) / 4;
}

void history_add_remote_life(struct history *history, const struct remote_life *closed, uint64_t now)
{
	history->heard_at = now;
	history->life = averaged(history->life, least(closed->calls + closed->on_link, REMOTE_LONGEST_LIFE));
	history->overlap = averaged(history->overlap, least(history->ended++ - closed->ended_before, LARGEST_OVERLAP));
	if (closed->searched_early)
		history->misses = closed->on_link ? 0 : least(history->misses + 1, MOST_MISSES);
}
