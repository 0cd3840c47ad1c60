/* SPDX-License-Identifier: BSD-2-Clause */
/* Sockets that move to shared memory or a fabric, for programs that opt in. See fabsock(3). */
#ifndef FABSOCK_RSOCKET_H
#define FABSOCK_RSOCKET_H

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SOL_RDMA 0x10000

/* Options at level SOL_RDMA. The first five have the numbers that rdma-core gives them. */
enum {
	RDMA_SQSIZE,
	RDMA_RQSIZE,
	RDMA_INLINE,
	RDMA_IOMAPSIZE,
	RDMA_ROUTE,
	FABSOCK_SO_WINDOW = 0x100, /* int: bytes that a writer may be ahead of its reader */
	FABSOCK_SO_PATH, /* string, read only: "kernel" or the transport */
	FABSOCK_SO_REASON /* string, read only: why it is not on a faster path */
};

/* Holds the value of either string option. */
#define FABSOCK_NAME_SIZE 40

int rsocket(int domain, int type, int protocol);
int rbind(int socket, const struct sockaddr *address, socklen_t length);
int rlisten(int socket, int backlog);
int raccept(int socket, struct sockaddr *address, socklen_t *length);
int rconnect(int socket, const struct sockaddr *address, socklen_t length);
int rshutdown(int socket, int how);
int rclose(int socket);

ssize_t rrecv(int socket, void *buffer, size_t size, int flags);
ssize_t rrecvfrom(int socket, void *buffer, size_t size, int flags, struct sockaddr *address, socklen_t *length);
ssize_t rrecvmsg(int socket, struct msghdr *message, int flags);
ssize_t rread(int socket, void *buffer, size_t size);
ssize_t rreadv(int socket, const struct iovec *vector, int count);

ssize_t rsend(int socket, const void *buffer, size_t size, int flags);
ssize_t rsendto(int socket, const void *buffer, size_t size, int flags, const struct sockaddr *address,
		socklen_t length);
ssize_t rsendmsg(int socket, const struct msghdr *message, int flags);
ssize_t rwrite(int socket, const void *buffer, size_t size);
ssize_t rwritev(int socket, const struct iovec *vector, int count);

int rpoll(struct pollfd *fds, nfds_t count, int timeout);
int rselect(int count, fd_set *readable, fd_set *writable, fd_set *exceptional, struct timeval *timeout);
int repoll_create(int flags);
int repoll_ctl(int set, int operation, int fd, struct epoll_event *event);
int repoll_wait(int set, struct epoll_event *events, int capacity, int timeout);

int rgetpeername(int socket, struct sockaddr *address, socklen_t *length);
int rgetsockname(int socket, struct sockaddr *address, socklen_t *length);
int rsetsockopt(int socket, int level, int name, const void *value, socklen_t length);
int rgetsockopt(int socket, int level, int name, void *value, socklen_t *length);
int rfcntl(int socket, int command, ...);

/* Writes into the peer's memory. Both ends set RDMA_IOMAPSIZE before they connect. */
off_t riomap(int socket, void *buffer, size_t size, int protection, int flags, off_t offset);
int riounmap(int socket, void *buffer, size_t size);
size_t riowrite(int socket, const void *buffer, size_t size, off_t offset, int flags);

#ifdef __cplusplus
}
#endif

#endif
