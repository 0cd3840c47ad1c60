/*
 * Two processes exchange messages through the r* calls, and say which path carried them.
 *
 *   cc echo.c $(pkg-config --cflags --libs fabsock) && ./a.out
 */
#include <arpa/inet.h>
#include <err.h>
#include <fabsock/rsocket.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static int echo(int listener)
{
	int fd = raccept(listener, NULL, NULL);
	char buffer[4096];
	ssize_t size;

	while ((size = rrecv(fd, buffer, sizeof(buffer), 0)) > 0)
		rsend(fd, buffer, size, 0);
	return rclose(fd);
}

int main(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };
	socklen_t length = sizeof(address);
	int listener = rsocket(AF_INET, SOCK_STREAM, 0), count, reply;
	char path[FABSOCK_NAME_SIZE];

	if (rbind(listener, (struct sockaddr *)&address, length) || rlisten(listener, 1) ||
	    rgetsockname(listener, (struct sockaddr *)&address, &length))
		err(1, "listen");
	if (fork() == 0)
		return echo(listener);

	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	if (rconnect(fd, (struct sockaddr *)&address, length))
		err(1, "connect");
	for (count = 0; count < 100000; count++)
		if (rsend(fd, &count, sizeof(count), 0) < 0 || rrecv(fd, &reply, sizeof(reply), MSG_WAITALL) <= 0 ||
		    reply != count)
			errx(1, "message %d did not come back", count);
	length = sizeof(path);
	if (rgetsockopt(fd, SOL_RDMA, FABSOCK_SO_PATH, path, &length))
		err(1, "FABSOCK_SO_PATH");
	printf("%d round trips over %s\n", count, path);
	rclose(fd);
	wait(NULL);
	return 0;
}
