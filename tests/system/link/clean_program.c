/*
 * A program without faults, for checkers to look at: it plays ping-pong with its child until the kernel carries no more
 * of the bytes, and then ends in the way that its argument names. It fails if the stream never leaves the kernel.
 * Like bash, it has a getenv of its own, which no other thread may call.
 *
 * usage: clean_program close|leave-open|stop-peer|fork
 */
#include <arpa/inet.h>
#include <linux/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rstream/base/sys.h"

enum { ROUNDS = 200, PATIENCE_SECONDS = 50 };

static pthread_t first_thread;

static void require(int holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "clean_program: %s\n", what);
	_exit(1);
}

char *getenv(const char *name)
{
	size_t length = strlen(name);

	require(!first_thread || pthread_equal(first_thread, pthread_self()), "another thread read the environment");
	for (char **entry = environ; entry && *entry; entry++)
		if (!strncmp(*entry, name, length) && (*entry)[length] == '=')
			return *entry + length + 1;
	return NULL;
}

static unsigned long long kernel_bytes(int fd)
{
	struct tcp_info info = { 0 };

	require(!sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof info }), "no TCP_INFO");
	return info.tcpi_bytes_received;
}

static void play_until_fast(int fd)
{
	unsigned long long before;

	do {
		before = kernel_bytes(fd);
		for (int round = 0; round < ROUNDS; round++) {
			char ball = (char)round;

			require(write(fd, &ball, 1) == 1 && read(fd, &ball, 1) == 1 && ball == (char)round, "no echo");
		}
	} while (kernel_bytes(fd) != before);
}

static int echo(int listener)
{
	int fd = accept(listener, NULL, NULL);
	char ball;

	alarm(PATIENCE_SECONDS);
	while (read(fd, &ball, 1) == 1 && write(fd, &ball, 1) == 1)
		continue;
	return 0;
}

static void reap(pid_t child)
{
	int status;

	require(waitpid(child, &status, 0) == child && status == 0, "a child failed");
}

/* The peer goes on only when this process has gone, which closes the pipe. */
static void stop_until_exit(pid_t peer, const int waker[2])
{
	kill(peer, SIGSTOP);
	require(waitpid(peer, NULL, WUNTRACED) == peer && write(waker[1], &peer, sizeof peer) == sizeof peer,
		"no stop");
}

static int wake_afterwards(const int waker[2])
{
	pid_t peer = 0;

	close(waker[1]);
	while (read(waker[0], &peer, sizeof peer) > 0)
		continue;
	return peer ? kill(peer, SIGCONT) : 0;
}

int main(int count, char **words)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int listener = socket(AF_INET, SOCK_STREAM, 0), waker[2];

	first_thread = pthread_self();
	require(count == 2, "which ending?");
	require(!bind(listener, (void *)&address, sizeof address) && !listen(listener, 1) &&
			!getsockname(listener, (void *)&address, &(socklen_t){ sizeof address }),
		"cannot listen");

	pid_t peer = fork();

	if (!peer)
		return echo(listener);
	require(!pipe(waker), "no pipe");
	if (!fork())
		return wake_afterwards(waker);

	int fd = socket(AF_INET, SOCK_STREAM, 0);

	alarm(PATIENCE_SECONDS);
	require(!connect(fd, (void *)&address, sizeof address), "cannot connect");
	play_until_fast(fd);
	if (!strcmp(words[1], "close")) {
		close(fd);
		reap(peer);
	} else if (!strcmp(words[1], "stop-peer")) {
		stop_until_exit(peer, waker);
	} else if (!strcmp(words[1], "fork")) {
		pid_t child = fork();

		if (!child)
			return 0;
		reap(child);
	}
	return 0;
}
