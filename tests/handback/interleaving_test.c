/* Visits every state that the moves of world.c can reach. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "tests/handback/world.h"

#include <cmocka.h>

enum { TABLE_SIZE = 1 << 23, DEEPEST = 200 };
/* The world up to the unused part of the shared header; the rings follow that. */
#define FRONT (offsetof(struct world, memory) + sizeof(struct shm_header))

struct snapshot {
	uint64_t front[FRONT / sizeof(uint64_t)];
	uint8_t rings[2 * WINDOW];
};

static uint64_t *table;
static const char *path[DEEPEST];
static struct census {
	unsigned states, clean_ends, resets, salvages, overlaps;
} census;

static void save(struct snapshot *snapshot)
{
	memcpy(snapshot->front, &world, FRONT);
	memcpy(snapshot->rings, world.memory.bytes + SHM_HEADER_SIZE, sizeof(snapshot->rings));
}

static void restore(const struct snapshot *snapshot)
{
	memcpy(&world, snapshot->front, FRONT);
	memcpy(world.memory.bytes + SHM_HEADER_SIZE, snapshot->rings, sizeof(snapshot->rings));
}

/* A move that changes only a ring's free space changes nothing. */
static bool has_moved(const struct snapshot *from)
{
	return memcmp(from->front, &world, FRONT) != 0;
}

static bool is_new(const struct snapshot *snapshot)
{
	uint64_t hash = 1;

	for (unsigned i = 0; i < ARRAY_LENGTH(snapshot->front); i++)
		if (snapshot->front[i])
			hash = ((hash ^ hash >> 29) + snapshot->front[i] + ((uint64_t)i << 48)) *
			       UINT64_C(0x9e3779b97f4a7c15);
	for (uint64_t slot = hash >> 32; table[slot %= TABLE_SIZE] != hash; slot++) {
		if (!table[slot]) {
			assert_true(++census.states < TABLE_SIZE / 4 * 3);
			table[slot] = hash;
			return true;
		}
	}
	return false;
}

static void object(const char *complaint, unsigned depth)
{
	for (unsigned i = 0; i < depth; i++)
		print_error("%s\n", path[i]);
	fail_msg("%s", complaint);
}

static void judge(unsigned depth)
{
	if (world.wrong)
		object(world.wrong, depth);
	if (world.writer.shm.link.state != LINK_UP || world.reader.shm.link.state != LINK_UP)
		object("an honest peer is taken for a broken one", depth);
	/* Shared memory outlives its writer, so only a death in the middle of the replay may lose bytes. */
	if (world.ending == ENDED_IN_RESET &&
	    (!world.writer.dead || (world.on_shm && !(world.writer.state.mine.flags & NOTICE_REPLAYING))))
		object("the stream is reset without need", depth);
	census.clean_ends += world.ending == ENDED_CLEANLY;
	census.resets += world.ending == ENDED_IN_RESET;
	census.salvages += world.reader.state.salvaging;
	census.overlaps += handback_overlap(&world.reader.state, &world.reader.shm.link) > 0;
}

static void explore(unsigned depth)
{
	struct snapshot here;
	bool stuck = true;

	save(&here);
	if (!is_new(&here))
		return;
	judge(depth);
	if (world.ending)
		return;
	assert_true(depth < DEEPEST);
	for (const struct move *move = moves; move < moves + move_count; move++) {
		move->make();
		if (!has_moved(&here))
			continue;
		stuck &= move->optional;
		path[depth] = move->name;
		explore(depth + 1);
		restore(&here);
	}
	if (stuck)
		object("the stream is stuck", depth);
}

static void explore_all(bool on_shm)
{
	table = calloc(TABLE_SIZE, sizeof(*table));
	assert_non_null(table);
	census = (struct census){ 0 };
	world_begin(on_shm);
	explore(0);
	free(table);
	print_message("# %u states\n", census.states);
	assert_true(census.clean_ends && census.resets && census.overlaps);
}

static void every_interleaving_on_shared_memory(void **state)
{
	(void)state;
	explore_all(true);
	assert_true(census.salvages);
}

static void every_interleaving_on_a_fabric_that_is_late(void **state)
{
	(void)state;
	explore_all(false);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_interleaving_on_shared_memory),
		cmocka_unit_test(every_interleaving_on_a_fabric_that_is_late),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
