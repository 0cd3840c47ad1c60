/* Streams to another host that is cut off, or whose firewall forgets silent connections. */
#include <arpa/inet.h>

#include "tests/scenarios/samples.h"

static const char usage[] = "usage: partition serve ADDRESS PORT\n"
			    "       partition ways-out|timeouts ADDRESS PORT CUT-COMMAND HEAL-COMMAND\n"
			    "       partition firewall ADDRESS PORT";

enum { TIMEOUTS = 8, FIREWALL_SAMPLES = 4, FIREWALL_SECONDS = 8 };

static struct sockaddr_in server = { .sin_family = AF_INET };
static struct {
	_Atomic uint32_t ready, cut, done, healed;
} * board;

static void await_count(_Atomic uint32_t *word, uint32_t count)
{
	CHECK(word_await(word, count, clock_now() + PATIENCE * MILLISECOND));
}

static void serve_one(int fd)
{
	if (echo(fd))
		converse(fd);
}

static _Noreturn void serve(void)
{
	int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));

	handle(SIGCHLD, SIG_IGN, 0);
	MUST(bind(listener, (struct sockaddr *)&server, sizeof(server)));
	MUST(listen(listener, SOMAXCONN));
	for (;;) {
		int fd = answer(listener);

		in_child(serve_one, fd);
		close(fd);
	}
}

static int open_remote(void)
{
	int fd = MUST(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));

	MUST(connect(fd, (struct sockaddr *)&server, sizeof(server)));
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	expect_fast(fd);
	return fd;
}

static void await_cut(void)
{
	word_add(&board->ready);
	await_count(&board->cut, 1);
}

static void take_a_way_out(int number)
{
	int fd = open_remote();

	hand_over(fd);
	await_queued(fd, LOAD);
	await_cut();
	int source = leave_in_silence(fd, &ways_out[number]);

	if (source < 0 && !(ways_out[number].final && is_preloaded()))
		fail("%s resets the stream", ways_out[number].name);
	word_add(&board->done);
	await_count(&board->healed, 1);
	if (source >= 0)
		expect_whole_conversation(source);
}

static void time_out(int number)
{
	static const enum wait_way ways[] = { BY_BLOCKING, BY_POLL, BY_LEVEL, BY_BLOCKING };
	bool by_keep_alive = number & 4, writing = number % 4 == 3;
	int fd = open_remote();

	if (by_keep_alive)
		keep_alive(fd, 1, 1, 2);
	else
		set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 2000);
	await_cut();

	uint64_t began = clock_now();

	if (!by_keep_alive)
		send_pattern(fd, 100);
	/* Bytes in flight would put the probes off. */
	if (by_keep_alive && writing)
		EVENTUALLY(kernel_state(fd) == TCP_CLOSE);
	expect_timeout(fd, ways[number % 4], writing ? POLLOUT : POLLIN);
	CHECK(clock_now() - began < A_FEW_SECONDS && (by_keep_alive || clock_now() - began > 1900 * MILLISECOND));
	word_add(&board->done);
}

static void run_partitioned(void (*sample)(int), int count, const char *cut, const char *heal)
{
	board = shared_new(sizeof(*board), NULL);
	start_samples(sample, count);
	await_count(&board->ready, count);
	CHECK(system(cut) == 0); /* NOLINT(cert-env33-c) */
	word_set(&board->cut, 1);
	await_count(&board->done, count);
	CHECK(system(heal) == 0); /* NOLINT(cert-env33-c) */
	word_set(&board->healed, 1);
	await_samples();
}

static void outlast_the_firewall(int number)
{
	bool own_keep_alive = number & 1, curious = number & 2;
	int fd = open_remote();

	if (own_keep_alive)
		keep_alive(fd, 600, 60, 4);
	int idle = option_of(fd, IPPROTO_TCP, TCP_KEEPIDLE);
	uint64_t before = kernel_received(fd);

	for (uint64_t end = clock_now() + FIREWALL_SECONDS * SECOND; clock_left(end); pause_for(5 * MILLISECOND)) {
		round_trip(fd);
		CHECK(!curious || option_of(fd, SOL_SOCKET, SO_KEEPALIVE) == own_keep_alive);
		CHECK(!curious || option_of(fd, IPPROTO_TCP, TCP_KEEPIDLE) == idle);
	}
	CHECK(!is_preloaded() || kernel_received(fd) == before);
	CHECK(fdopen(fd, "r"));
	send_pattern(fd, 100);
	CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, A_FEW_SECONDS / MILLISECOND) == 1);
	expect_pattern(fd, 100);
	CHECK(option_of(fd, SOL_SOCKET, SO_KEEPALIVE) == own_keep_alive);
	CHECK(option_of(fd, IPPROTO_TCP, TCP_KEEPIDLE) == idle);
}

int main(int count, char **arguments)
{
	if (count < 4 || inet_pton(AF_INET, arguments[2], &server.sin_addr) != 1)
		fail("%s", usage);
	server.sin_port = htons(atoi(arguments[3]));
	closefrom(3);
	if (!strcmp(arguments[1], "serve"))
		serve();
	else if (!strcmp(arguments[1], "firewall"))
		side_by_side(outlast_the_firewall, FIREWALL_SAMPLES);
	else if (!strcmp(arguments[1], "ways-out") && count == 6)
		run_partitioned(take_a_way_out, WAYS_OUT, arguments[4], arguments[5]);
	else if (!strcmp(arguments[1], "timeouts") && count == 6)
		run_partitioned(time_out, TIMEOUTS, arguments[4], arguments[5]);
	else
		fail("%s", usage);
}
