/* Limits on address space and locked memory. A program of its own, as the other scenarios' buffers would count. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/legacy/scenario.h"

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
