#include "util/base/socket.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

/* The kernel cuts it to net.core.rmem_max or wmem_max. */
enum { DATAGRAM_BUFFER = 4 << 20 };

int socket_open_bound(int type, union inet_address *local)
{
	int fd = socket(local->any.sa_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), error;

	if (fd < 0)
		return -errno;
	if (type == SOCK_STREAM && address_port(local))
		socket_set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (type == SOCK_DGRAM) {
		socket_set(fd, SOL_SOCKET, SO_RCVBUF, DATAGRAM_BUFFER);
		socket_set(fd, SOL_SOCKET, SO_SNDBUF, DATAGRAM_BUFFER);
	}
	error = bind(fd, &local->any, address_length(local)) ? -errno : address_of_socket(local, fd);
	if (!error)
		return fd;
	close(fd);
	return error;
}

int socket_watch_datagrams(struct loop *loop, struct fd_watch *watch, union inet_address *local)
{
	int error;

	watch->fd = socket_open_bound(SOCK_DGRAM, local);
	if (watch->fd < 0)
		return watch->fd;
	error = loop_watch(loop, watch, EPOLLIN);
	if (error)
		close(watch->fd);
	return error;
}
