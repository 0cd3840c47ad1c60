/* A process that exits, or fails to exec, while its peer is stopped. */

#include "tests/scenarios/samples.h"

enum { PIECE = 10, CLIENTS = 3, VISITS = 12 };

static struct {
	_Atomic uint32_t step;
	pid_t peer;
} * board;

static void await_step(uint32_t step)
{
	CHECK(word_await(&board->step, step, NEVER));
}

static void read_slowly(int fd)
{
	for (uint64_t at = 0; at < LOAD; at += PIECE) {
		expect_range(fd, at, at + PIECE);
		pause_for(100 * MICROSECOND);
	}
}

static void read_past_the_load(int fd)
{
	read_slowly(fd);
	fail("a read past the last byte returns %zd: %m", read(fd, &(char){ 0 }, 1));
}

static void *run_reader(void *fd)
{
	read_slowly(*(int *)fd);
	return NULL;
}

static void *run_endless_reader(void *fd)
{
	read_past_the_load(*(int *)fd);
	return NULL;
}

static void hold_until_released(int fd)
{
	(void)fd;
	await_step(1);
}

static void send_and_expect_an_orderly_end(int fd)
{
	send_range(fd, 0, LOAD);
	expect_range(fd, 0, LOAD);
	expect_end(fd);
}

static void fail_to_exec(int number)
{
	bool inheritable = number & 1, shared = number & 2, threaded = number & 4, close_early = number & 8;

	board = shared_new(sizeof(*board), NULL);
	int fd = open_stream(send_and_expect_an_orderly_end);
	pid_t relative = shared ? in_child(hold_until_released, fd) : 0;
	pthread_t reader;

	await_queued(fd, LOAD);
	stop(peer);
	send_range(fd, 0, LOAD / 2);
	MUST(fcntl(fd, F_SETFD, inheritable ? 0 : FD_CLOEXEC));
	CHECK(!threaded || pthread_create(&reader, NULL, run_reader, &fd) == 0);

	uint64_t deadline = clock_now() + A_FEW_SECONDS;

	for (int i = 0; i < 2; i++)
		FAILS(execl("/nonexistent", "nonexistent", NULL), ENOENT);
	CHECK(clock_left(deadline));
	send_range(fd, LOAD / 2, LOAD);
	/* On a fabric, unread bytes that were left to a relative come back only with the peer's replay. */
	if (!close_early || (shared && is_on_fabric()))
		MUST(kill(peer, SIGCONT));
	if (threaded)
		join(reader);
	else
		expect_range(fd, 0, LOAD);
	FAILS(recv(fd, &(char){ 0 }, 1, MSG_DONTWAIT), EAGAIN);
	MUST(close(fd));
	word_set(&board->step, 1);
	CHECK(!relative || reap(relative) == 0);
	MUST(kill(peer, SIGCONT));
	CHECK(reap(peer) == 0);
}

SCENARIO(failed_exec_leaves_the_stream_whole)
{
	side_by_side(fail_to_exec, 16);
}

/* Runs after the library's own handler, which is registered when a stream first becomes busy. */
static void dawdle(void)
{
	pause_for(600 * MILLISECOND);
}

static void dawdle_while_the_peer_goes_on(void)
{
	kill(board->peer, SIGCONT);
	dawdle();
}

static void send_and_wait(int fd)
{
	send_range(fd, 0, LOAD);
	await_step(1);
}

static void exit_under_a_reader(int number)
{
	void (*handler)(void) = number & 1 ? dawdle_while_the_peer_goes_on : dawdle;
	pthread_t reader;

	CHECK(atexit(handler) == 0 && at_quick_exit(handler) == 0);
	int fd = open_stream(send_and_wait);

	if (number & 2)
		in_child(hold_until_released, fd);
	await_queued(fd, LOAD);
	stop(board->peer = peer);
	CHECK(pthread_create(&reader, NULL, run_endless_reader, &fd) == 0);
	pause_for(10 * MILLISECOND);
	if (number & 4)
		quick_exit(0);
	exit(0);
}

static void watch_an_exit(int number)
{
	board = shared_new(sizeof(*board), NULL);
	CHECK(reap(in_child(exit_under_a_reader, number)) == 0);
	MUST(kill(board->peer, SIGCONT));
	word_set(&board->step, 1);
}

SCENARIO(exit_gives_a_reading_thread_no_byte_twice)
{
	side_by_side(watch_an_exit, 8);
}

enum ending { CLOSE_AND_EXIT, EXIT, QUICK_EXIT, BARE_EXIT, SHUTDOWN_AND_EXIT, EXEC, CLOSE_AND_STAY, ENDINGS };

static void end_by(enum ending ending, int fd)
{
	if (ending == CLOSE_AND_EXIT || ending == CLOSE_AND_STAY)
		MUST(close(fd));
	if (ending == SHUTDOWN_AND_EXIT)
		MUST(shutdown(fd, SHUT_WR));
	if (ending == CLOSE_AND_STAY) {
		word_set(&board->step, 1);
		await_step(2);
	}
	if (ending == EXEC)
		MUST(execlp("true", "true", NULL));
	if (ending == QUICK_EXIT)
		quick_exit(0);
	if (ending == BARE_EXIT)
		_exit(0);
	exit(0);
}

static uint64_t last_words;

static void hear_last_words(int fd)
{
	expect_range(fd, 0, last_words);
	expect_end(fd);
	word_set(&board->step, 2);
}

static void say_last_words(int ending)
{
	int fd = open_stream(hear_last_words);

	stop(board->peer = peer);
	send_range(fd, 0, last_words);
	end_by(ending, fd);
}

static void outlive_a_writer(int number)
{
	board = shared_new(sizeof(*board), NULL);
	last_words = number < ENDINGS ? 100 : 200000;
	pid_t writer = in_child(say_last_words, number % ENDINGS);

	EVENTUALLY(board->step || has_exited(writer));
	pause_for(SECOND);
	MUST(kill(board->peer, SIGCONT));
	CHECK(reap(writer) == 0);
}

SCENARIO(last_words_reach_a_stopped_reader)
{
	side_by_side(outlive_a_writer, 2 * ENDINGS);
}

static void visit(int port)
{
	int fd = dial(FAMILY_IPV4, port);

	expect_fast(fd);
	/* The server goes to sleep, and so takes a bell just as the client ends. */
	for (int i = 0; i < 4; i++) {
		pause_for(100 * MICROSECOND);
		round_trip(fd);
	}
}

static void visit_often(int port)
{
	for (int i = 0; i < VISITS; i++)
		CHECK(reap(in_child(visit, port)) == 0);
}

SCENARIO(epoll_server_outlives_short_lived_clients)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);

	for (int i = 0; i < CLIENTS; i++)
		in_child(visit_often, port);
	int set = MUST(epoll_create1(0));

	MUST(watch(set, EPOLL_CTL_ADD, listener, EPOLLIN));
	for (int served = 0; served < CLIENTS * VISITS;) {
		struct epoll_event event;
		char bytes[256];
		ssize_t length;

		CHECK(epoll_wait(set, &event, 1, -1) == 1);
		if (event.data.fd == listener)
			MUST(watch(set, EPOLL_CTL_ADD, answer(listener), EPOLLIN));
		else if ((length = MUST(read(event.data.fd, bytes, sizeof(bytes)))))
			CHECK(write(event.data.fd, bytes, length) == length);
		else
			served += MUST(close(event.data.fd)) == 0;
	}
}
