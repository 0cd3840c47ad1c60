#include "rstream/stream/eagerness.h"

#include "rstream/base/clock.h"

/* A shortcut costs about as much as this many calls in the kernel, and a life must be longer for it to pay. */
enum { SHORTCUT_COST = 8, PAYING_LIFE = 24, LONGEST_LIFE = 64, LIVES_WEIGHED = 8, FEWEST_LIVES = 4 };
enum { BUSY_CALLS = 256 };
enum { AT_ONCE = 1, EARLY = 4, LATE = 48, RELUCTANT = 64 };
enum { SEARCHES_PER_HALVING = 4, MOST_HALVINGS = 10 };
enum { MOST_CREDIT = 16, MISS_COST = 4 };
enum { WASTE_COST = 64, TOO_MUCH_WASTE = 2 * WASTE_COST, MOST_WASTE = 4 * WASTE_COST, USE_REFUND = 8 };

static const uint64_t MEMORY_SPAN = 5 * SECOND;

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

struct eagerness eagerness_of(const struct history *history, uint32_t ports, uint64_t now)
{
	struct eagerness when = { EAGERNESS_NEVER, AT_ONCE, EAGERNESS_NEVER };
	bool knows_lives = history->lives >= FEWEST_LIVES;

	if (is_stale(history, now))
		return when;
	if (history->waste >= TOO_MUCH_WASTE)
		when.answer = RELUCTANT;
	if (history->calls < BUSY_CALLS)
		return when;
	if (knows_lives && history->life_sum < PAYING_LIFE * history->lives) {
		when.wish = RELUCTANT;
		return when;
	}
	when.wish = knows_lives ? AT_ONCE : EAGERNESS_FIRST_COUNT;
	if (!is_drawn(history, ports) || when.answer != AT_ONCE)
		return when;
	if (history->credit)
		when.search = LATE;
	else
		when.search = knows_lives ? EARLY : EAGERNESS_FIRST_COUNT;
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

void history_add_shortcut(struct history *history)
{
	history->credit = least(history->credit + 1, MOST_CREDIT);
}

void history_add_life(struct history *history, uint64_t calls, uint64_t on_link, bool took_shortcut)
{
	if (history->lives == LIVES_WEIGHED)
		history->life_sum -= history->life_sum / LIVES_WEIGHED;
	else
		history->lives++;
	history->life_sum += least(calls, LONGEST_LIFE);
	if (took_shortcut && on_link < SHORTCUT_COST)
		history->waste = least(history->waste + WASTE_COST, MOST_WASTE);
	else
		history->waste = less(history->waste, took_shortcut ? USE_REFUND : 1);
	if (!took_shortcut && calls >= PAYING_LIFE)
		history->credit = less(history->credit, MISS_COST);
}
