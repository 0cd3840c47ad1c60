/*
 * talker serve PORT: an echo server with one thread.
 * talker call ADDRESS PORT COUNT LIFE PAUSE: COUNT connections take turns, each for LIFE requests or with 0 for ever.
 * PAUSE microseconds follow each request. With -DINLINE it reads and writes without libc, as Go does.
 * With -DPOLLS the client waits in poll.
 */
#include <arpa/inet.h>
#include <err.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#ifdef INLINE
#include "rstream/base/sys.h"
#define read(fd, bytes, size) sys_call(SYS_read, fd, (long)(bytes), size, 0, 0, 0)
#define write(fd, bytes, size) sys_call(SYS_write, fd, (long)(bytes), size, 0, 0, 0)
#endif

enum { REQUEST_SIZE = 64 };

static void watch(int set, int fd)
{
	if (epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .fd = fd } }))
		err(1, "epoll_ctl");
}

static void serve(int port)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(port) };
	int listener = socket(AF_INET, SOCK_STREAM, 0), set = epoll_create1(0);
	struct epoll_event event;
	char bytes[REQUEST_SIZE];

	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 4096))
		err(1, "listen");
	watch(set, listener);
	while (epoll_wait(set, &event, 1, -1) == 1) {
		int fd = event.data.fd;
		ssize_t length = fd == listener ? 0 : read(fd, bytes, sizeof(bytes));

		if (fd == listener)
			watch(set, accept(listener, NULL, NULL));
		else if (length <= 0 || write(fd, bytes, length) != length)
			close(fd);
	}
}

static int dial(const struct sockaddr_in *address)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	if (connect(fd, (const struct sockaddr *)address, sizeof(*address)))
		err(1, "connect");
	return fd;
}

static void exchange(int fd)
{
	char bytes[REQUEST_SIZE] = "";

	if (write(fd, bytes, sizeof(bytes)) != sizeof(bytes))
		errx(1, "no request");
#ifdef POLLS
	poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, -1);
#endif
	if (read(fd, bytes, sizeof(bytes)) != sizeof(bytes))
		errx(1, "no echo");
}

static void call(const struct sockaddr_in *address, int count, int life, int pause)
{
	int *fds = calloc(count, sizeof(*fds));

	for (int index = 0; index < count; index++)
		fds[index] = dial(address);
	puts("connected");
	fflush(stdout);
	for (long round = 1;; round++) {
		for (int *fd = fds; fd < fds + count; fd++) {
			exchange(*fd);
			if (pause)
				usleep(pause);
			if (life && round % life == 0 && !close(*fd))
				*fd = dial(address);
		}
	}
}

int main(int argc, char **argv)
{
	signal(SIGPIPE, SIG_IGN);
	if (argc == 3 && strcmp(argv[1], "serve") == 0)
		serve(atoi(argv[2]));
	else if (argc == 7)
		call(&(struct sockaddr_in){ .sin_family = AF_INET,
					    .sin_port = htons(atoi(argv[3])),
					    .sin_addr = { inet_addr(argv[2]) } },
		     atoi(argv[4]), atoi(argv[5]), atoi(argv[6]));
	return 1;
}
