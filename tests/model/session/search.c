#include "tests/model/session/search.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEEPEST = 600, FIRST_TABLE_SIZE = 1 << 16, MOST_CHOICES = 64 * MOST_ENDS };

static struct choice {
	const struct move *move;
	struct end *end;
} path[DEEPEST];
static uint64_t path_hashes[DEEPEST];
static unsigned depth;

static struct {
	uint64_t *hashes;
	uint64_t size, count;
} visited;

static size_t world_size(void)
{
	return offsetof(struct world, ends) + end_count() * sizeof(struct end);
}

void world_save(struct world *copy)
{
	carrier_save();
	memcpy(copy, &world, world_size());
}

void world_restore(const struct world *copy)
{
	memcpy(&world, copy, world_size());
	carrier_restore();
}

static bool is_busy(const struct end *end)
{
	return end->stepping && is_running(end);
}

static bool is_anyone_busy(void)
{
	for (unsigned number = 0; number < end_count(); number++)
		if (is_busy(&world.ends[number]))
			return true;
	return false;
}

/* False when the move does not apply or changes nothing. `here` is a copy of the world before it. */
static bool try_move(struct choice choice, const struct world *here)
{
	path[depth] = choice;
	if (!choice.move->make(choice.end))
		return false;
	carrier_save();
	if (memcmp(here, &world, world_size()) != 0)
		return true;
	require(choice.move->make != process_act, "the action loop never ends");
	return false;
}

static void print_end(const struct end *end)
{
	const struct epoch *epoch = &end->session.epoch;
	const struct link *link = &end->shm.link;

	printf(" | wrote %u read %u", end->written, end->read);
	if (end->engaged)
		printf(" tx %u rx %u fate %u urgency %u escape %u said %02x heard %02x link %u/%u %u/%u", epoch->tx,
		       epoch->rx, epoch->fate, epoch->urgency, epoch->escape, epoch->mine.flags, epoch->theirs.flags,
		       (unsigned)link->acked, (unsigned)link->written, (unsigned)link->consumed,
		       (unsigned)link->received);
}

/* Makes the moves again, to show where each left its end. A complaint on the way ends the list. */
void object(const char *complaint)
{
	static bool retracing;

	if (!retracing) {
		retracing = true;
		printf("not ok - %s\n# medium %u, bytes %u and %u\n#", complaint, scenario.medium, scenario.bytes[0],
		       scenario.bytes[1]);
		world_begin();
		for (const struct choice *choice = path; choice <= path + depth && choice->move; choice++) {
			struct end *end = choice->end;

			printf("\n# end %u: %s", number_of(end), choice->move->name);
			if (choice->move->make == process_act)
				printf(" %d", __builtin_ctz(end->step.due & ~end->step.passed_over));
			choice->move->make(end);
			print_end(end);
		}
	}
	printf("\n");
	exit(EXIT_FAILURE);
}

static void rest(enum rank rank)
{
	path[depth].move = NULL;
	judge_rest(rank);
}

/* Every state. */

static uint64_t mix(uint64_t a, uint64_t b)
{
	unsigned __int128 product = (unsigned __int128)a * b;

	return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t hash_world(void)
{
	uint64_t hash = 0, key = 0, word;

	for (size_t at = 0; at < world_size(); at += sizeof word) {
		memcpy(&word, (const char *)&world + at, sizeof word);
		key += UINT64_C(0x9e3779b97f4a7c15);
		hash += mix(word ^ key, word ^ (key << 29 | key >> 35));
	}
	return hash | 1;
}

static bool insert(uint64_t hash)
{
	for (uint64_t slot = hash >> 8;; slot++) {
		uint64_t *entry = &visited.hashes[slot & (visited.size - 1)];

		if (*entry == hash)
			return false;
		if (!*entry) {
			*entry = hash;
			return true;
		}
	}
}

static void grow_table(void)
{
	uint64_t *old = visited.hashes, old_size = visited.size;

	visited.size = most(4 * old_size, FIRST_TABLE_SIZE);
	visited.hashes = calloc(visited.size, sizeof *old);
	require(visited.hashes, "the checker is out of memory");
	for (uint64_t slot = 0; slot < old_size; slot++)
		if (old[slot])
			insert(old[slot]);
	free(old);
}

static bool is_new(void)
{
	uint64_t hash = hash_world();

	if (visited.count >= visited.size / 4 * 3)
		grow_table();
	if (insert(hash)) {
		visited.count++;
		path_hashes[depth] = hash;
		return true;
	}
	for (unsigned earlier = 0; earlier < depth; earlier++)
		require(path_hashes[earlier] != hash, "the moves go round for ever");
	return false;
}

static void explore(void);

/* Whether any move of the rank was made. */
static bool explore_rank(enum rank rank, bool disturbs, const struct world *here)
{
	bool busy = is_anyone_busy(), moved = false;

	for (const struct move *move = moves; move < moves + move_count && move->rank <= rank; move++) {
		for (struct end *end = world.ends; move->rank == rank && end < world.ends + end_count(); end++) {
			bool preempts = busy && !(move->interrupts && is_busy(end));

			if ((preempts && !world.preemptions) || !try_move((struct choice){ move, end }, here))
				continue;
			moved = true;
			world.disturbances -= disturbs;
			world.preemptions -= preempts;
			require(++depth < DEEPEST, "a run never ends");
			explore();
			depth--;
			world_restore(here);
		}
	}
	return moved;
}

static void explore(void)
{
	struct world here;

	if (!is_new())
		return;
	world_save(&here);

	bool moved = explore_rank(RANK_DUE, false, &here);

	if (!moved || world.disturbances)
		moved |= explore_rank(RANK_TIMER, moved, &here);
	if (!moved)
		rest(RANK_TIMER);
	moved |= explore_rank(RANK_RECOVERY, false, &here);
	if (!moved) {
		rest(RANK_RECOVERY);
		explore_rank(RANK_FINALE, false, &here);
	}
	if (world.disturbances)
		explore_rank(RANK_DISTURBANCE, true, &here);
}

uint64_t search_all(void)
{
	free(visited.hashes);
	memset(&visited, 0, sizeof visited);
	depth = 0;
	world_begin();
	explore();
	return visited.count;
}

/* One run. */

unsigned search_random(unsigned below)
{
	static uint64_t state;

	state += UINT64_C(0x9e3779b97f4a7c15);
	return mix(state, state ^ UINT64_C(0xd1342543de82ef95)) % below;
}

/* Tries the rank's moves in turn from a random one. Each is skipped by its own odds, unless nothing else applies. */
static bool make_any(enum rank rank, const uint8_t *reluctance, const struct world *here)
{
	unsigned order[MOST_CHOICES], count = 0, spared = 0;

	for (unsigned move = 0; move < move_count; move++)
		for (unsigned end = 0; moves[move].rank == rank && end < end_count(); end++)
			order[count++] = move * MOST_ENDS + end;
	for (unsigned left = count; left;) {
		unsigned at = search_random(left), index = order[at];

		order[at] = order[--left];
		if (reluctance[index] && search_random(reluctance[index]))
			order[MOST_CHOICES - ++spared] = index;
		else if (try_move((struct choice){ &moves[index / MOST_ENDS], &world.ends[index % MOST_ENDS] }, here))
			return true;
	}
	for (; spared; spared--) {
		unsigned index = order[MOST_CHOICES - spared];

		if (try_move((struct choice){ &moves[index / MOST_ENDS], &world.ends[index % MOST_ENDS] }, here))
			return true;
	}
	return false;
}

static bool disturb(const uint8_t *reluctance, const struct world *here)
{
	if (!world.disturbances || !make_any(search_random(3) ? RANK_DISTURBANCE : RANK_TIMER, reluctance, here))
		return false;
	world.disturbances--;
	return true;
}

static bool go_on(const uint8_t *reluctance, const struct world *here)
{
	if (!search_random(32) && make_any(RANK_RECOVERY, reluctance, here))
		return true;
	if (make_any(RANK_DUE, reluctance, here) || (search_random(2) && disturb(reluctance, here)) ||
	    make_any(RANK_TIMER, reluctance, here))
		return true;
	rest(RANK_TIMER);
	if (make_any(RANK_RECOVERY, reluctance, here))
		return true;
	rest(RANK_RECOVERY);
	return make_any(RANK_FINALE, reluctance, here);
}

void search_one_run(void)
{
	uint8_t reluctance[MOST_CHOICES];
	unsigned calm = search_random(16 * end_count()), odds = 2 + search_random(8);
	struct world here;

	for (unsigned index = 0; index < MOST_CHOICES; index++)
		reluctance[index] = search_random(3) ? 0 : 20;
	world_begin();
	for (depth = 0;; require(++depth < DEEPEST, "a run never ends")) {
		world_save(&here);
		if (depth >= calm && !search_random(odds) && disturb(reluctance, &here))
			continue;
		if (!go_on(reluctance, &here))
			return;
	}
}
