/* A peer that is stopped or killed while the stream leaves the library's sight. */
#include <spawn.h>

#include "tests/scenarios/samples.h"

enum { TASTE = 1000, MANY = 12 };

/* The sample may change its user or its session, so a process that does neither has the peer go on. */
static int start_waker(pid_t *stopped, int signal)
{
	int ends[2];

	MUST(pipe2(ends, O_CLOEXEC));
	if (!MUST(fork())) {
		close(ends[1]);
		_exit(read(ends[0], &(char){ 0 }, 1) != 1 || kill(*stopped, signal));
	}
	close(ends[0]);
	return ends[1];
}

static void leave_a_stopped_peer(int number)
{
	pid_t *stopped = shared_new(sizeof(*stopped), NULL);
	int waker = start_waker(stopped, SIGCONT), fd = open_stream(converse);

	await_queued(fd, LOAD);
	stop(*stopped = peer);
	int source = leave_in_silence(fd, &ways_out[number]);

	if (source < 0)
		fail("%s resets the stream", ways_out[number].name);
	MUST(write(waker, "", 1));
	expect_whole_conversation(source);
}

SCENARIO(no_way_out_waits_for_a_stopped_peer)
{
	side_by_side(leave_a_stopped_peer, WAYS_OUT);
}

static void send_and_sleep(int fd)
{
	send_range(fd, 0, LOAD);
	pause();
}

static int open_to_doomed_peer(enum family family)
{
	int fd = open_cold_on(family, send_and_sleep);

	expect_fast(fd);
	hand_over(fd);
	return fd;
}

static void leave_a_killed_peer(enum family family, const struct way_out *way)
{
	int fd = open_to_doomed_peer(family);

	await_queued(fd, LOAD);
	expect_range(fd, 0, TASTE);
	MUST(kill(peer, SIGKILL));
	CHECK(reap(peer) == 128 + SIGKILL);

	int source = way->take(fd);

	expect_range(source, TASTE, LOAD);
	ssize_t end = read(source, &(char){ 0 }, 1);

	CHECK(end == 0 || (end < 0 && errno == ECONNRESET && is_on_fabric()));
}

static void leave_on_ipv4(int number)
{
	leave_a_killed_peer(FAMILY_IPV4, &ways_out[number]);
}

SCENARIO(last_bytes_of_a_killed_peer_take_every_way_out)
{
	side_by_side(leave_on_ipv4, WAYS_OUT);
}

static void leave_on_ipv6(int number)
{
	leave_a_killed_peer(number % 2 ? FAMILY_MAPPED : FAMILY_IPV6, &ways_out[number]);
}

SCENARIO(last_bytes_of_a_killed_peer_on_ipv6)
{
	side_by_side(leave_on_ipv6, WAYS_OUT);
}

/* A read that waits at the very moment of the repair gets an error. */
static void exec_a_late_reader(int fd)
{
	char script[200];

	MUST(fcntl(fd, F_SETFD, 0));
	snprintf(script, sizeof script, "kill -9 %d; sleep 1; n=$(wc -c <&%d 2>&-) || %s; [ $n = %d ]", peer, fd,
		 is_on_fabric() ? "exit 0" : ":", LOAD - TASTE);
	MUST(execle("/bin/bash", "bash", "-c", script, NULL, (char *[]){ "PATH=/usr/bin:/bin", NULL }));
}

static void leave_a_peer_that_is_then_killed(int number)
{
	static const char *const ways[] = {
		"exec", "fdopen", "SCM_RIGHTS", "an heir", "seccomp", "unshare", "dup2 onto hidden numbers"
	};
	const struct way_out *way = ways_out;
	pid_t *doomed = shared_new(sizeof(*doomed), NULL);
	int waker = start_waker(doomed, SIGKILL), fd = open_to_doomed_peer(FAMILY_IPV4);
	uint8_t bytes[LOAD];
	ssize_t length = 0, more;

	await_queued(fd, LOAD);
	expect_range(fd, 0, TASTE);
	stop(*doomed = peer);
	if (!number) {
		close(waker);
		exec_a_late_reader(fd);
	}
	while (strcmp(way->name, ways[number]) != 0)
		way++;

	int source = way->take(fd);

	MUST(write(waker, "", 1));
	CHECK(poll(&(struct pollfd){ source, POLLIN, 0 }, 1, -1) == 1);
	pause_for(SECOND);
	while ((more = read(source, bytes + length, sizeof bytes - length)) > 0)
		length += more;
	CHECK(!memcmp(bytes, pattern_at(TASTE), length));
	CHECK(length == LOAD - TASTE || (is_on_fabric() && more < 0));
}

/* The killed peers are orphans here, with a status of their own. */
SCENARIO(stopped_peer_that_is_killed_leaves_no_false_end)
{
	pid_t samples[7];

	if (access("/bin/bash", X_OK))
		skip("there is no bash");
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
	for (size_t i = 0; i < ARRAY_LENGTH(samples); i++)
		samples[i] = in_child(leave_a_peer_that_is_then_killed, (int)i);
	for (size_t i = 0; i < ARRAY_LENGTH(samples); i++)
		if (reap(samples[i]))
			fail("sample %zu fails", i);
	while (wait(NULL) > 0)
		continue;
}

SCENARIO(names_outlast_a_killed_peer)
{
	struct sockaddr_in server = { AF_INET, 0, { htonl(INADDR_LOOPBACK + 1) }, { 0 } }, before[2], after[2];
	socklen_t size = sizeof server;
	int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));

	CHECK(!bind(listener, (void *)&server, size) && !listen(listener, 1));
	MUST(getsockname(listener, (void *)&server, &size));
	if (!(peer = MUST(fork()))) {
		int fd = MUST(socket(AF_INET, SOCK_STREAM, 0));

		CHECK(!connect(fd, (void *)&server, size) && echo(fd));
		send_and_sleep(fd);
	}
	int fd = answer(listener);

	expect_fast(fd);
	hand_over(fd);
	CHECK(!getsockname(fd, (void *)&before[0], &size) && !getpeername(fd, (void *)&before[1], &size));
	await_queued(fd, LOAD);
	CHECK(!kill(peer, SIGKILL) && reap(peer) == 128 + SIGKILL && fdopen(fd, "r"));
	CHECK(!getsockname(fd, (void *)&after[0], &size) && !getpeername(fd, (void *)&after[1], &size));
	CHECK(!memcmp(before, after, sizeof before));
	/* A program without the library must not take its peer for a local one. */
	CHECK(sys(getpeername, fd, &after[1], &size) == -ENOTCONN || !memcmp(before, after, sizeof before));
	expect_range(fd, 0, LOAD);
	CHECK(read(fd, &(char){ 0 }, 1) == 0 || is_on_fabric());
}

SCENARIO(many_stopped_peers_cost_a_spawn_one_wait)
{
	int streams[MANY];
	pid_t peers[MANY], child;

	for (int i = 0; i < MANY; i++) {
		streams[i] = open_cold(converse);
		peers[i] = peer;
		force_busy(streams[i]);
	}
	for (int i = 0; i < MANY; i++) {
		expect_fast(streams[i]);
		hand_over(streams[i]);
		await_queued(streams[i], LOAD);
		expect_range(streams[i], 0, TASTE);
		stop(peers[i]);
		MUST(fcntl(streams[i], F_SETFD, 0));
	}
	uint64_t deadline = clock_now() + A_FEW_SECONDS;

	CHECK(posix_spawnp(&child, "true", NULL, NULL, (char *[]){ "true", NULL }, (char *[]){ NULL }) == 0);
	CHECK(reap(child) == 0 && clock_left(deadline));
	for (int i = 0; i < MANY; i++) {
		send_range(streams[i], 0, LOAD);
		MUST(kill(peers[i], SIGCONT));
	}
	for (int i = 0; i < MANY; i++)
		expect_whole_conversation(streams[i]);
}

/* Left to its tuning, the buffer may grow to hold a whole window, and then no byte waits. */
static void sleep_with_a_fixed_buffer(int fd)
{
	set_option(fd, SOL_SOCKET, SO_RCVBUF, 64 << 10);
	CHECK(echo(fd));
	pause();
}

static void time_out_on_a_full_window(int number)
{
	static const enum wait_way ways[] = { BY_BLOCKING, BY_POLL, BY_LEVEL };
	int fd = open_cold(sleep_with_a_fixed_buffer);

	hand_over(fd);
	expect_fast(fd);
	hand_over(fd);
	set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 1500);
	if (number & 2)
		stop(peer);
	uint64_t began = clock_now();

	fill(fd);
	expect_timeout(fd, ways[number / 4], number & 1 ? POLLOUT : POLLIN);
	CHECK(clock_now() - began > SECOND && clock_now() - began < A_FEW_SECONDS);
	MUST(kill(peer, SIGKILL));
	reap(peer);
}

SCENARIO(user_timeout_fires_when_the_peer_stops_reading)
{
	side_by_side(time_out_on_a_full_window, 12);
}

/* The peer's kernel has room for these bytes, and answers probes. */
static void outlast_the_timeout(int number)
{
	int fd = open_stream(NULL), length = number ? LOAD : 100;

	set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 700);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	stop(peer);
	send_pattern(fd, length);
	CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 1800) == 0);
	MUST(kill(peer, SIGCONT));
	expect_pattern(fd, length);
	finish(fd);
}

SCENARIO(user_timeout_spares_a_stopped_peer_that_has_room)
{
	side_by_side(outlast_the_timeout, 2);
}
