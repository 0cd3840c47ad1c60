/*
 * The socket calls, with libc's signatures, results and errno, for any descriptor. The preload exports them under
 * libc's names, and libfabsock.so under rsocket's.
 */
#pragma once

#include "rstream/socket/libc.h"

/* Options that the engine answers itself, on TCP sockets that it knows. Each is an int. */
enum { SOL_FABSOCK = 0xfab5 };
enum {
	FABSOCK_OPTION_PATH = 1, /* get: the enum path of the outgoing direction */
	FABSOCK_OPTION_REASON, /* get: the enum reason */
	FABSOCK_OPTION_HAND_BACK, /* set: go back to the kernel, until the stream is busy again */
	FABSOCK_OPTION_UPGRADE, /* set: busy from now on, and from the start for sockets accepted from this one */
	FABSOCK_OPTION_WINDOW, /* get and set: the largest window for later upgrades; inherited by accept */
	FABSOCK_OPTION_SENDS, /* get and set: these three are the queue_limits, inherited like FABSOCK_OPTION_UPGRADE */
	FABSOCK_OPTION_RECEIVES,
	FABSOCK_OPTION_INLINE,
	FABSOCK_OPTION_SIDE_PORT, /* get: one of FABSOCK_SIDE_PORTS, at random */
	FABSOCK_OPTION_INVITATION, /* no int, but a struct iomap_invitation. Set: send it; get: the peer's */
};

int engine_socket(int domain, int type, int protocol);
int engine_listen(int fd, int backlog);
/* With flags of -1 it is accept. */
int engine_accept4(int fd, struct sockaddr *address, socklen_t *length, int flags);
int engine_connect(int fd, const struct sockaddr *address, socklen_t length);
int engine_shutdown(int fd, int how);
int engine_close(int fd);
int engine_close_range(unsigned first, unsigned last, int flags);
int engine_dup(int fd);
/* With flags of -1 it is dup2. */
int engine_dup3(int fd, int target, int flags);
int engine_fcntl(int fd, int command, long argument);
int engine_ioctl(int fd, unsigned long request, void *argument);
int engine_getsockname(int fd, struct sockaddr *address, socklen_t *length);
int engine_getpeername(int fd, struct sockaddr *address, socklen_t *length);
int engine_getsockopt(int fd, int level, int name, void *value, socklen_t *length);
int engine_setsockopt(int fd, int level, int name, const void *value, socklen_t length);

ssize_t engine_read(int fd, void *buffer, size_t size);
ssize_t engine_readv(int fd, const struct iovec *parts, int count);
ssize_t engine_preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags);
ssize_t engine_recv(int fd, void *buffer, size_t size, int flags);
ssize_t engine_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *address, socklen_t *length);
ssize_t engine_recvmsg(int fd, struct msghdr *message, int flags);
int engine_recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout);
ssize_t engine_write(int fd, const void *buffer, size_t size);
ssize_t engine_writev(int fd, const struct iovec *parts, int count);
ssize_t engine_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags);
ssize_t engine_send(int fd, const void *buffer, size_t size, int flags);
ssize_t engine_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *address,
		      socklen_t length);
ssize_t engine_sendmsg(int fd, const struct msghdr *message, int flags);
int engine_sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags);
ssize_t engine_sendfile(int fd, int source, off_t *offset, size_t count);
ssize_t engine_splice(int source, off_t *source_offset, int target, off_t *target_offset, size_t count, unsigned flags);

int engine_poll(struct pollfd *entries, nfds_t count, int timeout);
int engine_ppoll(struct pollfd *entries, nfds_t count, const struct timespec *timeout, const sigset_t *mask);
int engine_select(int count, fd_set *readers, fd_set *writers, fd_set *exceptions, struct timeval *timeout);
int engine_pselect(int count, fd_set *readers, fd_set *writers, fd_set *exceptions, const struct timespec *timeout,
		   const sigset_t *mask);
int engine_epoll_create1(int flags);
int engine_epoll_ctl(int fd, int operation, int target, struct epoll_event *event);
int engine_epoll_pwait(int fd, struct epoll_event *events, int capacity, int timeout, const sigset_t *mask);
int engine_epoll_pwait2(int fd, struct epoll_event *events, int capacity, const struct timespec *timeout,
			const sigset_t *mask);

/* Reads the settings and opens the table. Until then, and after a bad setting, every call goes to the kernel. */
void engine_start(void);

/* What libfabsock.so calls. The preload exports its own as fabsock_engine_1, so that a process has one engine. */
#define ENGINE_CALLS(X)                                                                                                \
	X(socket)                                                                                                      \
	X(accept4)                                                                                                     \
	X(connect)                                                                                                     \
	X(shutdown)                                                                                                    \
	X(close)                                                                                                       \
	X(fcntl)                                                                                                       \
	X(getsockopt)                                                                                                  \
	X(setsockopt)                                                                                                  \
	X(read)                                                                                                        \
	X(readv)                                                                                                       \
	X(recv)                                                                                                        \
	X(recvfrom)                                                                                                    \
	X(recvmsg)                                                                                                     \
	X(write)                                                                                                       \
	X(writev)                                                                                                      \
	X(send)                                                                                                        \
	X(sendto)                                                                                                      \
	X(sendmsg)                                                                                                     \
	X(poll)                                                                                                        \
	X(select)                                                                                                      \
	X(epoll_create1)                                                                                               \
	X(epoll_ctl)                                                                                                   \
	X(epoll_pwait)                                                                                                 \
	X(start)
#define ENGINE_MEMBER(name) typeof(engine_##name) *(name);
#define ENGINE_ENTRY(name) engine_##name,

struct engine {
	ENGINE_CALLS(ENGINE_MEMBER)
};
