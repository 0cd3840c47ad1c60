#include "rstream/link/shm/copy_nontemporal.h"

#include "rstream/base/clock.h"
#include "rstream/base/common.h"
#include "rstream/base/limits.h"
#include "rstream/base/user_copy.h"

/* The trials begin once the ring's pages are there. The least of several discounts an interruption. */
enum { ROUND = 512, FIRST_TRIAL = 32, TRIALS = 3, VERDICT = FIRST_TRIAL + FILL_WAYS * TRIALS };
/* Streaming is not tried where ordinary stores make 10 GB/s. */
enum { COST_UNIT = 64 << 10, CHEAP_COST = COST_UNIT / 10 };
/* It leaves the reader to fetch from memory, which weighs more where no next piece is being written meanwhile. */
enum { BULK_PIECE = 24 << 10, BULK_HANDICAP = 3, MESSAGE_HANDICAP = 6 };

struct fill_plan copier_plan(struct copier *copier)
{
	unsigned turn = copier->turn++ % ROUND;
	uint32_t *cost = copier->cost;

	if (turn == FIRST_TRIAL)
		cost[FILL_CACHED] = cost[FILL_STREAMING] = UINT32_MAX;
	if (turn >= FIRST_TRIAL && turn < FIRST_TRIAL + TRIALS)
		return (struct fill_plan){ FILL_CACHED, .timed = true };
	if (turn >= FIRST_TRIAL && turn < VERDICT && cost[FILL_CACHED] > CHEAP_COST)
		return (struct fill_plan){ FILL_STREAMING, .timed = true };
	if (turn == VERDICT)
		copier->streaming = cost[FILL_STREAMING] < cost[FILL_CACHED];
	return (struct fill_plan){ copier->streaming ? FILL_STREAMING : FILL_CACHED, .timed = false };
}

void copier_note(struct copier *copier, enum fill_way way, size_t length, uint64_t time)
{
	if (way == FILL_STREAMING)
		time *= length >= BULK_PIECE ? BULK_HANDICAP : MESSAGE_HANDICAP;
	copier->cost[way] = least(copier->cost[way], time * COST_UNIT / length);
}

bool copier_copy_by(enum fill_way way, uint8_t *to, const uint8_t *from, size_t length)
{
	if (way == FILL_CACHED)
		return user_copy(to, from, length);

	size_t head = least(length, -(uintptr_t)to % CACHE_LINE), lines = (length - head) / CACHE_LINE * CACHE_LINE;

	return user_copy(to, from, head) && user_copy(to + head + lines, from + head + lines, length - head - lines) &&
	       user_copy_streaming(to + head, from + head, lines);
}

bool copier_copy(struct copier *copier, uint8_t *to, const uint8_t *from, size_t length)
{
	struct fill_plan plan = copier_plan(copier);
	uint64_t began = plan.timed ? clock_now() : 0;

	if (!copier_copy_by(plan.way, to, from, length))
		return false;
	if (plan.timed)
		copier_note(copier, plan.way, length, clock_now() - began);
	return true;
}
