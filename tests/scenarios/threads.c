/* Cancellation, threads that end, and several threads on one stream. */

#include "tests/scenarios/scenario.h"

static _Atomic int done;
static struct waiter waiter;

static void count_done(void *argument)
{
	(void)argument;
	done++;
}

/* A cancellation unwinds without clearing AddressSanitizer's marks, and its own runtime then trips over them. */
__attribute__((no_sanitize_address)) static void wait_and_read(int fd)
{
	pthread_cleanup_push(count_done, NULL);
	waiter_wait(&waiter, PATIENCE);
	fail("read gave %zd", read(fd, &(char){ 0 }, 1));
	pthread_cleanup_pop(0);
}

SCENARIO(cancel_in_each_blocked_call)
{
	int fd = open_stream(NULL);

	for (int way = 0; way < WAIT_WAYS; way++) {
		waiter = waiter_open(way, fd, POLLIN);
		pthread_t thread = in_sleeping_thread(wait_and_read, fd);

		CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED && done == way + 1);
		waiter_close(&waiter);
		expect_fast(fd);
	}
	close(fd);
	CHECK(reap(peer) == 0);
}

static void write_for_ever(int fd)
{
	for (;;)
		send_pattern(fd, PATTERN_SPAN);
}

static void discard(int fd)
{
	while (MUST(recv(fd, (char[1 << 16]){ 0 }, 1 << 16, 0)))
		;
}

static void stop_and_discard(int fd)
{
	raise(SIGSTOP);
	discard(fd);
}

SCENARIO(cancel_in_a_blocked_write)
{
	int fd = open_stream(stop_and_discard);

	MUST(waitpid(peer, NULL, WUNTRACED));
	pthread_t thread = in_sleeping_thread(write_for_ever, fd);

	CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
	kill(peer, SIGCONT);
	send_pattern(fd, LOAD);
	finish(fd);
}

static _Noreturn void *write_asynchronously_cancelled(void *argument)
{
	// NOLINTNEXTLINE(concurrency-thread-canceltype-asynchronous)
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	for (size_t size = 1;; size = size * 3 % (1 << 17))
		MUST(write(*(int *)argument, pattern_at(0), size));
}

SCENARIO(asynchronous_cancel_at_any_moment_of_a_write)
{
	skip_if_sanitized();
	int fd = open_stream(discard);
	pthread_t thread;

	for (int round = 0; round < 50; round++) {
		CHECK(pthread_create(&thread, NULL, write_asynchronously_cancelled, &fd) == 0);
		usleep(1000);
		CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
	}
	finish(fd);
}

static _Noreturn void *write_when_told(void *argument)
{
	// NOLINTNEXTLINE(concurrency-thread-canceltype-asynchronous)
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	for (done = 1; done == 1;)
		cpu_relax();
	for (int pauses = done; pauses; pauses--)
		cpu_relax();
	for (;;)
		MUST(write(*(int *)argument, "", 1));
}

/* libc chooses to send its signal while the thread is outside the call, and it arrives inside. */
SCENARIO(cancel_as_a_call_begins)
{
	skip_if_sanitized();
	int fd = open_stream(discard);
	uint64_t end = clock_now() + SECOND;
	pthread_t thread;

	for (int round = 0; clock_left(end); round++) {
		done = 0;
		CHECK(pthread_create(&thread, NULL, write_when_told, &fd) == 0);
		while (!done)
			sched_yield();
		done = 2 + round % 32;
		CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
	}
	finish(fd);
}

static _Noreturn void *read_and_write(void *argument)
{
	for (;;) {
		MUST(read(*(int *)argument, (char[64]){ 0 }, 64));
		MUST(write(*(int *)argument, "", 1));
	}
}

SCENARIO(cancel_as_a_read_wakes)
{
	int fd = open_stream(tick_and_discard);
	uint64_t end = clock_now() + SECOND;
	pthread_t thread;

	for (int round = 0; clock_left(end); round++) {
		CHECK(pthread_create(&thread, NULL, read_and_write, &fd) == 0);
		usleep(500 + round % 400);
		CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
	}
	MUST(shutdown(fd, SHUT_WR));
	discard(fd);
	CHECK(reap(peer) == 0);
}

static _Noreturn void *compute_after_a_round_trip(void *argument)
{
	// NOLINTNEXTLINE(concurrency-thread-canceltype-asynchronous)
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	round_trip(*(int *)argument);
	for (done++;;)
		cpu_relax();
}

SCENARIO(asynchronous_cancel_still_works_after_a_call)
{
	skip_if_sanitized();
	int fd = open_stream(NULL);
	pthread_t thread;

	CHECK(pthread_create(&thread, NULL, compute_after_a_round_trip, &fd) == 0);
	EVENTUALLY(done);
	CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
	expect_fast(fd);
	finish(fd);
}

static void *poll_for_ever(void *argument)
{
	while (recv(*(int *)argument, &(char){ 0 }, 1, MSG_DONTWAIT) < 0)
		continue;
	return NULL;
}

/* On a fabric these calls run a provider, whose own libc calls are cancellation points. */
SCENARIO(cancel_at_any_moment_of_calls_that_never_wait)
{
	int fd = open_stream(NULL);
	pthread_t thread;

	for (int round = 0; round < 50; round++) {
		CHECK(pthread_create(&thread, NULL, poll_for_ever, &fd) == 0);
		usleep(200);
		CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
	}
	expect_fast(fd);
	close(fd);
	CHECK(reap(peer) == 0);
}

static void *call_when_cancelled(void *argument)
{
	int fd = *(int *)argument;

	pthread_cancel(pthread_self());
	fail("the call returned %zd", done++ ? read(fd, &(char){ 0 }, 1) : write(fd, "", 1));
}

SCENARIO(pending_cancel_acts_in_a_call_that_need_not_wait)
{
	int fd = open_loaded();
	pthread_t thread;

	for (int i = 0; i < 2; i++)
		CHECK(pthread_create(&thread, NULL, call_when_cancelled, &fd) == 0 && join(thread) == PTHREAD_CANCELED);
	carry_on(fd);
	finish(fd);
}

static void read_uncancelled(int fd)
{
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
	expect_pattern(fd, 100);
}

SCENARIO(disabled_cancel_leaves_a_read_alone)
{
	int fd = open_stream(NULL);
	pthread_t thread = in_sleeping_thread(read_uncancelled, fd);

	pthread_cancel(thread);
	pause_for(10 * MILLISECOND);
	send_pattern(fd, 100);
	CHECK(join(thread) == NULL);
	finish(fd);
}

static void send_and_end_thread(int fd)
{
	send_pattern(fd, LOAD);
	pthread_exit(NULL);
}

SCENARIO(last_pthread_exit_ends_the_process)
{
	skip_if_sanitized();
	int fd = open_stream(send_and_end_thread);

	CHECK(reap(peer) == 0);
	expect_pattern(fd, LOAD);
	expect_end(fd);
}

static void *outlive_main(void *argument)
{
	join(*(pthread_t *)argument);
	round_trip(open_stream(NULL));
	return NULL;
}

SCENARIO(last_thread_returns_after_the_main_one_has_ended)
{
	static pthread_t first, second;

	skip_if_sanitized();
	first = pthread_self();
	CHECK(pthread_create(&second, NULL, outlive_main, &first) == 0);
	pthread_exit(NULL);
}

SCENARIO(each_of_several_blocked_readers_gets_its_byte)
{
	int fd = open_stream(NULL);
	pthread_t threads[4];

	for (int i = 0; i < 4; i++)
		threads[i] = in_sleeping_thread(read_a_byte, fd);
	CHECK(write(fd, "123", 3) == 3 && write(fd, "4", 1) == 1);
	for (int i = 0; i < 4; i++)
		join(threads[i]);
	finish(fd);
}

static void send_on_signal(int fd)
{
	raise(SIGSTOP);
	MUST(write(fd, "", 1));
	expect_end(fd);
}

SCENARIO(blocked_read_keeps_a_closed_stream_open)
{
	int fd = open_stream(send_on_signal);
	pthread_t thread = in_sleeping_thread(read_a_byte, fd);

	MUST(waitpid(peer, NULL, WUNTRACED));
	MUST(close(fd));
	/* The number is in use again, by something that the read must not touch. */
	CHECK(dup2(MUST(open("/dev/null", O_RDONLY)), fd) == fd);
	kill(peer, SIGCONT);
	join(thread);
	CHECK(reap(peer) == 0);
}

SCENARIO(read_is_ended_by_dup2_and_a_signal)
{
	int fd = open_stream(NULL), marker[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, marker));
	close(marker[1]);
	handle(SIGUSR1, empty_handler, SA_RESTART);
	pthread_t thread = in_sleeping_thread(expect_end, fd);

	MUST(dup2(marker[0], fd));
	pthread_kill(thread, SIGUSR1);
	join(thread);
	CHECK(reap(peer) == 0);
}

static void expect_all_writes(int fd)
{
	expect_pattern(fd, 64 * 5000);
}

SCENARIO(reader_that_slept_before_the_upgrade)
{
	int fd = open_cold(NULL);
	pthread_t thread = in_sleeping_thread(expect_all_writes, fd);

	for (int i = 0; i < 5000; i++)
		CHECK(write(fd, pattern_at(64 * i), 64) == 64);
	join(thread);
	expect_fast(fd);
	finish(fd);
}

enum { RECORD = 8, RECORDS_ALONE = 20000, RECORDS_TOGETHER = 2000 };

static void count_records(int fd)
{
	uint64_t record, next[2] = { 0, 0 };

	while (MUST(recv(fd, &record, RECORD, MSG_WAITALL)))
		CHECK(record / 2 == next[record % 2]++);
	CHECK(next[0] == RECORDS_ALONE + RECORDS_TOGETHER && next[1] == RECORDS_TOGETHER);
}

static void *write_odd_records(void *fd)
{
	for (uint64_t i = 0; i < RECORDS_TOGETHER; i++)
		CHECK(write(*(int *)fd, &(uint64_t){ 2 * i + 1 }, RECORD) == RECORD);
	return NULL;
}

SCENARIO(second_writer_joins_a_thread_that_had_the_stream_to_itself)
{
	int fd = open_stream(count_records);
	pthread_t thread = pthread_self();

	for (uint64_t i = 0; i < RECORDS_ALONE + RECORDS_TOGETHER; i++) {
		if (i == RECORDS_ALONE)
			CHECK(pthread_create(&thread, NULL, write_odd_records, &fd) == 0);
		CHECK(write(fd, &(uint64_t){ 2 * i }, RECORD) == RECORD);
	}
	join(thread);
	finish(fd);
}

enum { WORKERS = 3, TURNS = 300 };

static int shared_set, shared_stream;

static void *take_turns(void *argument)
{
	static _Atomic int inside;
	char byte;

	while (done < TURNS) {
		if (!ready(shared_set, 5))
			continue;
		CHECK(inside++ == 0 && recv(shared_stream, &byte, 1, MSG_DONTWAIT) == 1);
		if (++done < TURNS)
			MUST(write(shared_stream, "", 1));
		inside--;
		MUST(watch(shared_set, EPOLL_CTL_MOD, shared_stream, EPOLLIN | EPOLLONESHOT));
	}
	return argument;
}

SCENARIO(one_shot_goes_to_one_thread_at_a_time)
{
	pthread_t threads[WORKERS];

	shared_stream = open_stream(NULL);
	shared_set = MUST(epoll_create1(0));
	MUST(watch(shared_set, EPOLL_CTL_ADD, shared_stream, EPOLLIN | EPOLLONESHOT));
	for (int i = 0; i < WORKERS; i++)
		CHECK(pthread_create(&threads[i], NULL, take_turns, NULL) == 0);
	MUST(write(shared_stream, "", 1));
	for (int i = 0; i < WORKERS; i++)
		join(threads[i]);
	finish(shared_stream);
}

static void expect_readable_set(int set)
{
	CHECK(ready(set, -1) == EPOLLIN);
}

static void expect_readable(int fd)
{
	CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, -1) == 1);
}

SCENARIO(one_byte_wakes_every_kind_of_sleeper)
{
	int fd = open_stream(NULL), sets[2] = { MUST(epoll_create1(0)), MUST(epoll_create1(0)) };
	pthread_t threads[6];

	MUST(watch(sets[0], EPOLL_CTL_ADD, fd, EPOLLIN));
	MUST(watch(sets[1], EPOLL_CTL_ADD, fd, EPOLLIN));
	for (int i = 0; i < 6; i++)
		threads[i] = i < 4 ? in_sleeping_thread(expect_readable_set, sets[i % 2])
				   : in_sleeping_thread(expect_readable, fd);
	MUST(write(fd, "", 1));
	for (int i = 0; i < 6; i++)
		join(threads[i]);
	read_a_byte(fd);
	finish(fd);
}

SCENARIO(modify_from_another_thread_wakes_a_sleeper)
{
	int fd = open_loaded(), set = MUST(epoll_create1(0));

	MUST(watch(set, EPOLL_CTL_ADD, fd, 0));
	pthread_t thread = in_sleeping_thread(expect_readable_set, set);

	MUST(watch(set, EPOLL_CTL_MOD, fd, EPOLLIN));
	join(thread);
	carry_on(fd);
	finish(fd);
}

static void *wait_in_every_way(void *argument)
{
	int fd = *(int *)argument;

	expect_fast(fd);
	for (int way = 0; way < WAIT_WAYS; way++) {
		waiter = waiter_open(way, fd, POLLIN);
		CHECK(write_by(way, fd, 0, 1) == 1 && waiter_wait(&waiter, PATIENCE));
		waiter_close(&waiter);
		read_a_byte(fd);
	}
	finish(fd);
	return NULL;
}

SCENARIO(thread_with_a_small_stack)
{
	pthread_attr_t attributes;
	pthread_t thread;

	skip_if_sanitized();
	int fd = open_cold(NULL);

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN + (16 << 10));
	CHECK(pthread_create(&thread, &attributes, wait_in_every_way, &fd) == 0);
	join(thread);
}

enum { RAMP = 251, RAMP_PIECE = 100, RAMP_READERS = 8, RAMP_HAND_BACKS = 10 };

static void write_ramps(int fd)
{
	uint8_t bytes[RAMP + RAMP_PIECE];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i % RAMP;
	for (size_t at = 0; recv(fd, &(char){ 0 }, 1, MSG_DONTWAIT); at = (at + RAMP_PIECE) % RAMP) {
		CHECK(write(fd, bytes + at, RAMP_PIECE) == RAMP_PIECE);
		pause_for(20 * MICROSECOND);
	}
}

static void read_ramps(int fd, int flags)
{
	uint8_t bytes[1 << 16];

	for (ssize_t length; (length = recv(fd, bytes, sizeof(bytes), flags));) {
		CHECK(length > 0 || errno == EAGAIN);
		for (ssize_t i = 1; i < length; i++)
			if (bytes[i] != (bytes[i - 1] + 1) % RAMP)
				fail("a read of %zd bytes has a gap at %zd", length, i);
		if (flags & MSG_DONTWAIT)
			pause_for(50 * MICROSECOND);
	}
}

static void *poll_ramps(void *argument)
{
	read_ramps(*(int *)argument, MSG_DONTWAIT);
	return NULL;
}

static void *await_ramps(void *argument)
{
	read_ramps(*(int *)argument, 0);
	return NULL;
}

static void hand_back_under_readers(int fd)
{
	pthread_t readers[RAMP_READERS];

	expect_fast(fd);
	hand_over(fd);
	for (int i = 0; i < RAMP_READERS; i++)
		CHECK(pthread_create(&readers[i], NULL, i % 2 ? poll_ramps : await_ramps, &fd) == 0);
	pause_for(MILLISECOND);
	force_hand_back(fd);
	pause_for(20 * MILLISECOND);
	MUST(shutdown(fd, SHUT_WR));
	for (int i = 0; i < RAMP_READERS; i++)
		join(readers[i]);
}

SCENARIO(reads_beside_other_readers_have_no_gaps)
{
	int streams[RAMP_HAND_BACKS];
	pid_t peers[RAMP_HAND_BACKS];

	/* ThreadSanitizer cannot follow a peer that is forked beside threads. */
	for (int i = 0; i < RAMP_HAND_BACKS; i++) {
		streams[i] = open_cold(write_ramps);
		peers[i] = peer;
	}
	for (int i = 0; i < RAMP_HAND_BACKS; i++) {
		hand_back_under_readers(streams[i]);
		CHECK(reap(peers[i]) == 0);
	}
}
