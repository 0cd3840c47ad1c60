/* The small print of select, poll and epoll(7). */
#include <sys/eventfd.h>
#include <sys/select.h>

#include "tests/scenarios/scenario.h"

static int set_with(int fd, uint32_t events)
{
	int set = MUST(epoll_create(1));

	MUST(watch(set, EPOLL_CTL_ADD, fd, events));
	return set;
}

SCENARIO(no_wait_ends_before_its_time)
{
	int fd = open_stream(NULL);

	for (int way = BY_POLL; way < WAIT_WAYS; way++) {
		struct waiter waiter = waiter_open(way, fd, POLLIN);
		uint64_t deadline = clock_now() + 7 * MILLISECOND;

		CHECK(!waiter_wait(&waiter, 7) && !clock_left(deadline));
		waiter_close(&waiter);
	}
	finish(fd);
}

SCENARIO(select_writes_back_the_time_left_and_clears_its_sets)
{
	int fd = open_stream(NULL);
	struct timeval limit = { 0, 5000 };
	fd_set readable = { 0 };

	FD_SET(fd, &readable);
	CHECK(select(fd + 1, &readable, NULL, NULL, &limit) == 0 && !limit.tv_usec && !FD_ISSET(fd, &readable));
	FD_SET(fd, &readable);
	limit.tv_sec = 100;
	load(fd);
	CHECK(select(FD_SETSIZE, &readable, NULL, NULL, &limit) == 1 && limit.tv_sec > 50 && limit.tv_sec <= 100);
	carry_on(fd);
	finish(fd);
}

SCENARIO(waits_refuse_bad_arguments_although_a_stream_is_ready)
{
	skip_if_sanitized();
	int fd = open_loaded(), set = set_with(fd, EPOLLIN), closed = MUST(dup(fd));
	struct pollfd entries[] = { { fd, POLLIN, 0 }, { closed, POLLIN, 0 }, { -1, POLLIN, 7 }, { fd, POLLOUT, 0 } };
	struct epoll_event event;
	fd_set readable = { 0 };
	volatile int none = 0;

	close(closed);
	CHECK(poll(entries, 4, -1) == 3 && entries[0].revents == POLLIN && entries[1].revents == POLLNVAL);
	CHECK(entries[2].revents == 0 && entries[3].revents == POLLOUT);
	FAILS(ppoll(entries, 1, &(struct timespec){ 0, -1 }, NULL), EINVAL);
	FD_SET(fd, &readable);
	FAILS(select(fd + 1, &readable, NULL, NULL, &(struct timeval){ -1, 0 }), EINVAL);
	FD_SET(closed, &readable);
	FAILS(select(closed + 1, &readable, NULL, NULL, NULL), EBADF);
	FAILS(epoll_wait(set, &event, none, 0), EINVAL);
	FAILS(epoll_wait(fd, &event, 1, 0), EINVAL);
	FAILS(watch(set, 99, fd, EPOLLIN), EINVAL);
	FAILS(watch(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLEXCLUSIVE), EINVAL);
	FAILS(epoll_ctl(set, EPOLL_CTL_MOD, fd, NULL), EFAULT);
	CHECK(ready(set, 0) == EPOLLIN && epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL) == 0 && ready(set, 0) == 0);
	carry_on(fd);
	finish(fd);
}

SCENARIO(poll_with_a_thousand_entries)
{
	static struct pollfd entries[1000];
	int fd = open_stream(NULL), quiet = MUST(eventfd(0, 0));

	for (int i = 0; i < 1000; i++)
		entries[i] = (struct pollfd){ i % 100 == 99 ? fd : quiet, POLLIN, 0 };
	send_pattern(fd, 1);
	CHECK(poll(entries, 1000, -1) >= 1);
	CHECK(poll(entries, 1000, -1) == 10 && entries[999].revents == POLLIN);
	expect_pattern(fd, 1);
	finish(fd);
}

SCENARIO(epoll_takes_turns_when_maxevents_is_small)
{
	int set = MUST(epoll_create1(0)), fds[4] = { open_loaded(), open_loaded(), open_loaded(), MUST(eventfd(1, 0)) };
	uint64_t seen = 0;

	for (int i = 0; i < 4; i++)
		MUST(watch(set, EPOLL_CTL_ADD, fds[i], EPOLLIN));
	for (int i = 0; i < 200; i++) {
		struct epoll_event event;

		CHECK(epoll_wait(set, &event, 1, 0) == 1);
		seen |= UINT64_C(1) << event.data.fd;
	}
	CHECK(__builtin_popcountll(seen) == 4);
	for (int i = 0; i < 3; i++)
		carry_on(fds[i]);
}

SCENARIO(edges_that_do_not_fit_are_kept)
{
	int set = MUST(epoll_create1(0)), fds[3] = { open_stream(NULL), open_stream(NULL), open_stream(NULL) };
	uint64_t seen = 0;

	for (int i = 0; i < 3; i++) {
		MUST(watch(set, EPOLL_CTL_ADD, fds[i], EPOLLIN | EPOLLET));
		load(fds[i]);
	}
	for (struct epoll_event event; epoll_wait(set, &event, 1, 0) == 1;)
		seen |= UINT64_C(1) << event.data.fd;
	CHECK(__builtin_popcountll(seen) == 3);
	for (int i = 0; i < 3; i++)
		carry_on(fds[i]);
}

SCENARIO(each_set_gets_its_own_edge)
{
	int fd = open_stream(NULL), first = set_with(fd, EPOLLIN | EPOLLET), second = set_with(fd, EPOLLIN | EPOLLET);

	for (int i = 1; i <= 3; i++) {
		MUST(write(fd, pattern_at(i - 1), 1));
		CHECK(ready(first, PATIENCE) == EPOLLIN && ready(second, PATIENCE) == EPOLLIN);
		await_queued(fd, i);
		EVENTUALLY(!ready(first, 0) && !ready(second, 0));
	}
	expect_pattern(fd, 3);
	finish(fd);
}

SCENARIO(copy_of_an_epoll_set_outlives_the_original)
{
	int fd = open_loaded(), set = set_with(fd, EPOLLIN), copy = MUST(dup(set));

	close(set);
	CHECK(MUST(epoll_create1(0)) == set && ready(set, 0) == 0 && ready(copy, 0) == EPOLLIN);
	carry_on(fd);
	finish(fd);
}

SCENARIO(number_closed_without_delete_is_added_again)
{
	int fd = open_stream(NULL), set = set_with(fd, EPOLLIN | EPOLLOUT);

	close(fd);
	CHECK(reap(peer) == 0 && ready(set, 0) == 0);
	CHECK(dup2(open_loaded(), fd) == fd);
	FAILS(watch(set, EPOLL_CTL_MOD, fd, EPOLLIN), ENOENT);
	CHECK(watch(set, EPOLL_CTL_ADD, fd, EPOLLIN) == 0 && ready(set, 0) == EPOLLIN);
	carry_on(fd);
	finish(fd);
}

SCENARIO(empty_mask_still_reports_a_hang_up)
{
	int fd = open_loaded(), set = set_with(fd, 0);

	CHECK(ready(set, 0) == 0 && shutdown(fd, SHUT_WR) == 0 && ready(set, PATIENCE) == EPOLLHUP);
	expect_pattern(fd, LOAD);
	expect_end(fd);
}

SCENARIO(exclusive_entry_made_while_cold)
{
	int fd = open_cold(NULL), set = set_with(fd, EPOLLIN | EPOLLEXCLUSIVE);

	for (int i = 0; i < 2000; i++) {
		send_pattern(fd, 10);
		CHECK(ready(set, PATIENCE) == EPOLLIN);
		expect_pattern(fd, 10);
	}
	FAILS(watch(set, EPOLL_CTL_MOD, fd, EPOLLIN), EINVAL);
	finish(fd);
}

SCENARIO(one_shot_that_fired_while_cold_stays_spent)
{
	int fd = open_cold(NULL), set = set_with(fd, EPOLLOUT | EPOLLONESHOT);

	CHECK(ready(set, 0) == EPOLLOUT);
	/* Until the watch is armed again, only the outgoing direction can leave the kernel. */
	uint64_t before;

	do {
		before = kernel_sent(fd);
		for (int i = 0; i < 20; i++)
			round_trip(fd);
	} while (is_preloaded() && kernel_sent(fd) != before);
	CHECK(ready(set, 0) == 0 && watch(set, EPOLL_CTL_MOD, fd, EPOLLOUT | EPOLLONESHOT) == 0);
	expect_fast(fd);
	CHECK(ready(set, 0) == EPOLLOUT);
	CHECK(ready(set, 0) == 0);
	force_hand_back(fd);
	round_trip(fd);
	CHECK(ready(set, 5) == 0);
	finish(fd);
}

static void expect_readable_set(int set)
{
	CHECK(ready(set, PATIENCE) == EPOLLIN);
}

SCENARIO(child_waits_on_an_inherited_set)
{
	int fd = open_stream(NULL), set = set_with(fd, EPOLLIN);
	pid_t child = in_child(expect_readable_set, set);

	await_sleep(child);
	load(fd);
	CHECK(reap(child) == 0);
	carry_on(fd);
	finish(fd);
}

static int shared_set;

static void add_to_shared_set(int fd)
{
	MUST(watch(shared_set, EPOLL_CTL_ADD, fd, EPOLLIN));
}

SCENARIO(child_adds_the_stream_to_its_parents_set)
{
	int fd = open_cold(NULL);

	shared_set = MUST(epoll_create1(0));
	CHECK(reap(in_child(add_to_shared_set, fd)) == 0);
	for (int i = 0; i < 2000; i++) {
		send_pattern(fd, 10);
		expect_readable_set(shared_set);
		expect_pattern(fd, 10);
	}
	finish(fd);
}

SCENARIO(set_changes_with_every_request)
{
	int fd = open_stream(NULL), set = MUST(epoll_create1(0));
	uint64_t before = kernel_received(fd);

	for (int i = 0; i < 300; i++) {
		CHECK(watch(set, EPOLL_CTL_ADD, fd, EPOLLOUT) == 0 && ready(set, PATIENCE) == EPOLLOUT);
		send_pattern(fd, 1);
		CHECK(watch(set, EPOLL_CTL_MOD, fd, EPOLLIN) == 0 && ready(set, PATIENCE) == EPOLLIN);
		expect_pattern(fd, 1);
		MUST(watch(set, EPOLL_CTL_DEL, fd, 0));
	}
	CHECK(!is_preloaded() || kernel_received(fd) == before);
	finish(fd);
}

SCENARIO(upgrade_gives_no_edge_for_room_that_was_reported)
{
	int fd = open_cold(NULL), set = set_with(fd, EPOLLOUT | EPOLLET);

	CHECK(ready(set, PATIENCE) == EPOLLOUT);
	expect_fast(fd);
	CHECK(ready(set, 50) == 0);
	finish(fd);
}

SCENARIO(upgrade_keeps_an_edge_that_was_not_reported)
{
	int fd = open_cold(NULL), set = set_with(fd, EPOLLOUT | EPOLLET);

	expect_fast(fd);
	CHECK(ready(set, PATIENCE) == EPOLLOUT && ready(set, 50) == 0);
	finish(fd);
}

enum { BULK = 32 << 20 };

static void expect_bulk(int fd)
{
	expect_pattern(fd, BULK);
}

/* It takes a short write for a full buffer, and waits without having seen EAGAIN. */
SCENARIO(edge_triggered_writer_gets_every_edge_across_an_upgrade)
{
	int fd = open_cold(expect_bulk), set = set_with(fd, EPOLLOUT | EPOLLET);

	hand_over(fd);
	set_nonblocking(fd, true);
	for (size_t done = 0; done < BULK;) {
		size_t length = least(BULK - done, PATTERN_SPAN);
		ssize_t written = write(fd, pattern_at(done), length);

		CHECK(written > 0 || errno == EAGAIN);
		done += written > 0 ? written : 0;
		if (written != (ssize_t)length)
			CHECK(ready(set, PATIENCE / 2) == EPOLLOUT);
	}
	finish(fd);
}
