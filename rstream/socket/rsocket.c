/* libfabsock.so: the engine under rsocket's names. */
#pragma GCC visibility push(default)
#include <fabsock/rsocket.h>
#pragma GCC visibility pop

#include <dlfcn.h>
#include <stdarg.h>
#include <string.h>

#include "rstream/base/reason.h"
#include "rstream/link/link.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/iomap/iomap.h"

static const struct engine *_Atomic chosen;

/* The preload's engine, if the process has it. Another library's constructor may need it before ours has run. */
__attribute__((constructor)) static void choose_engine(void)
{
	static const struct engine own = { ENGINE_CALLS(ENGINE_ENTRY) };
	int saved = errno;
	const struct engine *found = dlsym(RTLD_DEFAULT, "fabsock_engine_1") ?: &own;

	/* A failed look-up must not show in the program's next dlerror. */
	if (found == &own)
		dlerror();
	found->start();
	chosen = found;
	errno = saved;
}

static const struct engine *engine(void)
{
	if (unlikely(!load_acquire(&chosen)))
		choose_engine();
	return load_relaxed(&chosen);
}

int rsocket(int domain, int type, int protocol)
{
	int fd = engine()->socket(domain, type, protocol), saved = errno;

	/* This fails for all but TCP, which leaves the socket to the kernel. */
	engine()->setsockopt(fd, SOL_FABSOCK, FABSOCK_OPTION_UPGRADE, &(int){ 1 }, sizeof(int));
	errno = saved;
	return fd;
}

#define FORWARD(type, name, parameters, call)                                                                          \
	type name parameters                                                                                           \
	{                                                                                                              \
		return call;                                                                                           \
	}

FORWARD(int, rbind, (int socket, const struct sockaddr *address, socklen_t length), bind(socket, address, length))
FORWARD(int, rlisten, (int socket, int backlog), listen(socket, backlog))
FORWARD(ssize_t, rrecv, (int socket, void *buffer, size_t size, int flags), engine()->recv(socket, buffer, size, flags))
FORWARD(ssize_t, rrecvfrom,
	(int socket, void *buffer, size_t size, int flags, struct sockaddr *address, socklen_t *length),
	engine()->recvfrom(socket, buffer, size, flags, address, length))
FORWARD(ssize_t, rrecvmsg, (int socket, struct msghdr *message, int flags), engine()->recvmsg(socket, message, flags))
FORWARD(ssize_t, rread, (int socket, void *buffer, size_t size), engine()->read(socket, buffer, size))
FORWARD(ssize_t, rreadv, (int socket, const struct iovec *vector, int count), engine()->readv(socket, vector, count))
FORWARD(ssize_t, rsend, (int socket, const void *buffer, size_t size, int flags),
	engine()->send(socket, buffer, size, flags))
FORWARD(ssize_t, rsendto,
	(int socket, const void *buffer, size_t size, int flags, const struct sockaddr *address, socklen_t length),
	engine()->sendto(socket, buffer, size, flags, address, length))
FORWARD(ssize_t, rsendmsg, (int socket, const struct msghdr *message, int flags),
	engine()->sendmsg(socket, message, flags))
FORWARD(ssize_t, rwrite, (int socket, const void *buffer, size_t size), engine()->write(socket, buffer, size))
FORWARD(ssize_t, rwritev, (int socket, const struct iovec *vector, int count), engine()->writev(socket, vector, count))
FORWARD(int, rpoll, (struct pollfd * fds, nfds_t count, int timeout), engine()->poll(fds, count, timeout))
FORWARD(int, rselect, (int count, fd_set *readable, fd_set *writable, fd_set *exceptional, struct timeval *timeout),
	engine()->select(count, readable, writable, exceptional, timeout))
FORWARD(int, repoll_ctl, (int set, int operation, int fd, struct epoll_event *event),
	engine()->epoll_ctl(set, operation, fd, event))
FORWARD(int, repoll_wait, (int set, struct epoll_event *events, int capacity, int timeout),
	engine()->epoll_pwait(set, events, capacity, timeout, NULL))
FORWARD(int, rgetpeername, (int socket, struct sockaddr *address, socklen_t *length),
	getpeername(socket, address, length))
FORWARD(int, rgetsockname, (int socket, struct sockaddr *address, socklen_t *length),
	getsockname(socket, address, length))

int raccept(int socket, struct sockaddr *address, socklen_t *length)
{
	int fd = engine()->accept4(socket, address, length, -1);

	if (fd >= 0)
		iomap_accepted(socket, fd);
	return fd;
}

int rconnect(int socket, const struct sockaddr *address, socklen_t length)
{
	int result = engine()->connect(socket, address, length);

	if (!result || errno == EINPROGRESS || errno == EINTR)
		iomap_connecting(socket);
	return result;
}

int rshutdown(int socket, int how)
{
	int result = engine()->shutdown(socket, how);

	if (!result && how != SHUT_RD)
		iomap_shut(socket);
	return result;
}

int rclose(int socket)
{
	iomap_close(socket);
	return engine()->close(socket);
}

/* Older programs pass a size, so the other bits mean nothing. */
int repoll_create(int flags)
{
	return flags >= 0 ? engine()->epoll_create1(flags & EPOLL_CLOEXEC) : libc_result(-EINVAL);
}

/* For each option at SOL_RDMA: the engine's, and its value on a socket that is the kernel's alone. */
static const struct option {
	int name, engine_name, otherwise;
	const char *(*spell)(unsigned value);
} options[] = {
	{ RDMA_SQSIZE, FABSOCK_OPTION_SENDS, LINK_SENDS, NULL },
	{ RDMA_RQSIZE, FABSOCK_OPTION_RECEIVES, LINK_RECEIVES, NULL },
	{ RDMA_INLINE, FABSOCK_OPTION_INLINE, 0, NULL },
	{ RDMA_IOMAPSIZE, 0, 0, NULL },
	{ FABSOCK_SO_WINDOW, FABSOCK_OPTION_WINDOW, LINK_WINDOW, NULL },
	{ FABSOCK_SO_PATH, FABSOCK_OPTION_PATH, PATH_KERNEL, path_name },
	{ FABSOCK_SO_REASON, FABSOCK_OPTION_REASON, REASON_FEATURE, reason_name },
};

/* Returns NULL with errno, for a bad socket or option. */
static const struct option *find_option(int socket, int name)
{
	if (engine()->getsockopt(socket, SOL_SOCKET, SO_TYPE, &(int){ 0 }, &(socklen_t){ sizeof(int) }))
		return NULL;
	for (const struct option *option = options; option < options + ARRAY_LENGTH(options); option++)
		if (option->name == name)
			return option;
	errno = name == RDMA_ROUTE ? EOPNOTSUPP : ENOPROTOOPT;
	return NULL;
}

int rsetsockopt(int socket, int level, int name, const void *value, socklen_t length)
{
	if (level != SOL_RDMA)
		return engine()->setsockopt(socket, level, name, value, length);

	const struct option *option = find_option(socket, name);
	int number, saved = errno;

	if (!option)
		return -1;
	if (option->spell)
		return libc_result(-ENOPROTOOPT);
	if (!value || length < sizeof(number))
		return libc_result(-EINVAL);
	memcpy(&number, value, sizeof(number));
	if (number < (name == RDMA_INLINE || name == RDMA_IOMAPSIZE ? 0 : 1))
		return libc_result(-EINVAL);
	if (name == RDMA_IOMAPSIZE)
		return libc_result(iomap_set_limit(engine(), socket, number));
	engine()->setsockopt(socket, SOL_FABSOCK, option->engine_name, &number, sizeof(number));
	errno = saved;
	return 0;
}

int rgetsockopt(int socket, int level, int name, void *value, socklen_t *length)
{
	if (level != SOL_RDMA)
		return engine()->getsockopt(socket, level, name, value, length);

	const struct option *option = find_option(socket, name);
	int number, saved = errno;

	if (!option)
		return -1;
	if (name == RDMA_IOMAPSIZE)
		number = iomap_limit(socket);
	else if (engine()->getsockopt(socket, SOL_FABSOCK, option->engine_name, &number,
				      &(socklen_t){ sizeof(number) }))
		number = option->otherwise;
	errno = saved;

	const char *text = option->spell ? option->spell(number) : NULL;
	size_t size = text ? strlen(text) + 1 : sizeof(number);

	if (!value || !length || *length < size)
		return libc_result(-EINVAL);
	memcpy(value, text ?: (const char *)&number, size);
	*length = size;
	return 0;
}

int rfcntl(int socket, int command, ...)
{
	va_list rest;

	va_start(rest, command);
	long argument = va_arg(rest, long);

	va_end(rest);
	return engine()->fcntl(socket, command, argument);
}

off_t riomap(int socket, void *buffer, size_t size, int protection, int flags, off_t offset)
{
	off_t result = iomap_map(engine(), socket, buffer, size, protection, offset);

	(void)flags;
	return result < 0 ? libc_result(result) : result;
}

int riounmap(int socket, void *buffer, size_t size)
{
	return libc_result(iomap_unmap(socket, buffer, size));
}

size_t riowrite(int socket, const void *buffer, size_t size, off_t offset, int flags)
{
	return libc_result(iomap_write(socket, buffer, size, offset, flags));
}
