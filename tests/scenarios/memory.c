/* Limits on address space and locked memory. A program of its own, as the other scenarios' buffers would count. */

#include "tests/scenarios/scenario.h"

static size_t address_space(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	size_t pages = 0;

	CHECK(file && fscanf(file, "%zu", &pages) == 1 && !fclose(file));
	return pages * getpagesize();
}

enum { MANY = 40 };

static void echo_on_many(int port)
{
	int fds[MANY];

	for (int i = 0; i < MANY; i++)
		CHECK(echo(fds[i] = dial(FAMILY_IPV4, port)));
	for (int i = 0; i < MANY; i++)
		CHECK(!echo(fds[i]));
}

static pid_t open_many(int *fds)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);
	pid_t child = in_child(echo_on_many, port);

	for (int i = 0; i < MANY; i++) {
		expect_fast(fds[i] = answer(listener));
		hand_over(fds[i]);
	}
	close(listener);
	return child;
}

static void close_many(const int *fds, pid_t child)
{
	for (int i = 0; i < MANY; i++)
		close(fds[i]);
	CHECK(reap(child) == 0);
}

SCENARIO(closed_streams_give_their_address_space_back)
{
	size_t before = address_space();
	int fds[MANY];

	skip_if_sanitized();
	for (int round = 0; round < 3; round++) {
		close_many(fds, open_many(fds));
		EVENTUALLY(address_space() < before + (4 << 20));
	}
}

static void take_the_usual_lock_limit(void)
{
	skip_if_sanitized();
	if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 << 20, 8 << 20 }))
		skip("the limit on locked memory is lower");
	if (!geteuid() && setuid(54321))
		skip("there is no ordinary user to become");
}

static void expect_room_to_lock(void)
{
	CHECK(mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

SCENARIO(all_memory_is_locked_before_streams_are_busy)
{
	int fds[MANY];

	take_the_usual_lock_limit();
	MUST(mlockall(MCL_CURRENT | MCL_FUTURE));
	pid_t child = open_many(fds);

	expect_room_to_lock();
	close_many(fds, child);
}

SCENARIO(all_memory_is_locked_while_streams_are_busy)
{
	int fds[MANY];

	take_the_usual_lock_limit();
	pid_t child = open_many(fds);

	MUST(mlockall(MCL_CURRENT | MCL_FUTURE));
	expect_fast(fds[0]);
	expect_room_to_lock();
	close_many(fds, child);
}

enum { ROOM = 64 << 20, FEWEST_FAST = 2 };

static void open_many_as_they_come(int *fds, pid_t *child)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);

	*child = in_child(echo_on_many, port);
	for (int i = 0; i < MANY; i++) {
		fds[i] = answer(listener);
		if (i < FEWEST_FAST)
			expect_fast(fds[i]);
		while (is_preloaded() && path_of(fds[i]) == PATH_KERNEL && reason_of(fds[i]) != REASON_MEMORY)
			round_trip(fds[i]);
		hand_over(fds[i]);
	}
	close(listener);
}

static void limit_address_space(size_t size)
{
	MUST(setrlimit(RLIMIT_AS, &(struct rlimit){ size, size }));
}

static bool can_map(size_t size)
{
	void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return memory != MAP_FAILED && !munmap(memory, size);
}

SCENARIO(rings_keep_to_a_share_of_the_address_space)
{
	int fds[MANY];
	pid_t child;

	skip_if_sanitized();
	limit_address_space(address_space() + ROOM);
	open_many_as_they_come(fds, &child);
	CHECK(can_map(ROOM - ROOM / 8));
	CHECK(!is_preloaded() || reason_of(fds[MANY - 1]) == REASON_MEMORY);
	close_many(fds, child);
}

SCENARIO(rings_give_way_to_a_limit_that_is_set_later)
{
	size_t before = address_space();
	int fds[MANY];

	skip_if_sanitized();
	pid_t child = open_many(fds);

	limit_address_space(before + ROOM);
	CHECK(can_map(ROOM - ROOM / 8));
	close_many(fds, child);
}

static void limit_parent(int megabytes)
{
	rlim_t size = (rlim_t)megabytes << 20;

	MUST(prlimit(getppid(), RLIMIT_AS, &(struct rlimit){ size, size }, NULL));
}

SCENARIO(rings_give_way_to_a_limit_that_another_process_sets)
{
	size_t before = address_space();
	int fds[MANY];

	skip_if_sanitized();
	pid_t child = open_many(fds);

	CHECK(reap(in_child(limit_parent, (before + ROOM) >> 20)) == 0);
	EVENTUALLY(can_map(ROOM - ROOM / 4));
	close_many(fds, child);
}
