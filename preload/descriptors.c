/* Making, changing and closing descriptors. Those that libfabric makes are hidden like our own. */
#include "preload/preload.h"
#include "preload/redirect.h"

#include <limits.h>
#include <stdarg.h>
#include <sys/resource.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

/* Inside the guard, only libfabric and what it loads call these; a fork handler of the program's is left alone. */
static bool is_for_library(void)
{
	return unlikely(guard.depth) && !process_is_forking();
}

static int hide_pair(long result, int pair[2])
{
	int first = result ? result : hidden_adopt(pair[0]), second = result ? result : hidden_adopt(pair[1]);

	unlock(&hidden_lock);
	if (first < 0 || second < 0) {
		result = first < 0 ? first : second;
		hidden_close(&first);
		hidden_close(&second);
		return libc_result(result);
	}
	pair[0] = first;
	pair[1] = second;
	return 0;
}

HOOK(int, socket, int domain, int type, int protocol)
{
	if (unlikely(redirect_was_skipped) && (domain == AF_INET || domain == AF_INET6))
		process_hand_back(REASON_DIRECT, STREAMS_FOR_GOOD);
	return is_for_library() ? libc_result(HIDDEN(sys(socket, domain, type, protocol)))
				: engine_socket(domain, type, protocol);
}

HOOK(int, socketpair, int domain, int type, int protocol, int pair[2])
{
	if (!is_for_library())
		return NEXT(socketpair)(domain, type, protocol, pair);
	lock(&hidden_lock);
	return hide_pair(sys(socketpair, domain, type, protocol, pair), pair);
}

HOOK(int, pipe2, int pair[2], int flags)
{
	if (!is_for_library())
		return NEXT(pipe2)(pair, flags);
	lock(&hidden_lock);
	return hide_pair(sys(pipe2, pair, flags), pair);
}

HOOK(int, pipe, int pair[2])
{
	return is_for_library() ? hook_pipe2(pair, 0) : NEXT(pipe)(pair);
}

HOOK(int, eventfd, unsigned value, int flags)
{
	return is_for_library() ? libc_result(HIDDEN(sys(eventfd2, value, flags))) : NEXT(eventfd)(value, flags);
}

HOOK(int, timerfd_create, int clock, int flags)
{
	return is_for_library() ? libc_result(HIDDEN(sys(timerfd_create, clock, flags)))
				: NEXT(timerfd_create)(clock, flags);
}

HOOK(int, epoll_create1, int flags)
{
	return is_for_library() ? libc_result(HIDDEN(sys(epoll_create1, flags))) : engine_epoll_create1(flags);
}

HOOK(int, epoll_create, int size)
{
	return size > 0 ? hook_epoll_create1(0) : NEXT(epoll_create)(size);
}

HOOK(int, listen, int fd, int backlog)
{
	return engine_listen(fd, backlog);
}

HOOK(int, accept4, int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	if (!is_for_library())
		return engine_accept4(fd, address, length, flags);
	/* The lock must not be held while a listener blocks. */
	if (!(sys(fcntl, fd, F_GETFL) & O_NONBLOCK))
		sys(ppoll, (&(struct pollfd){ .fd = fd, .events = POLLIN }), 1, NULL, NULL, 0);
	return libc_result(HIDDEN(sys(accept4, fd, address, length, flags)));
}

HOOK(int, accept, int fd, struct sockaddr *address, socklen_t *length)
{
	return is_for_library() ? hook_accept4(fd, address, length, 0) : engine_accept4(fd, address, length, -1);
}

HOOK(int, connect, int fd, const struct sockaddr *address, socklen_t length)
{
	return engine_connect(fd, address, length);
}
ALIAS(__connect, connect);

HOOK(int, shutdown, int fd, int how)
{
	return engine_shutdown(fd, how);
}

HOOK(int, close, int fd)
{
	return engine_close(fd);
}
ALIAS(__close, close);

HOOK(int, close_range, unsigned first, unsigned last, int flags)
{
	return engine_close_range(first, last, flags);
}

HOOK(void, closefrom, int first)
{
	struct rlimit limit = { 0 };
	int saved = errno;

	first = first < 0 ? 0 : first;
	if (engine_close_range(first, UINT_MAX, 0) && getrlimit(RLIMIT_NOFILE, &limit) == 0)
		for (uint64_t fd = first; fd < least(limit.rlim_max, TABLE_SIZE); fd++)
			engine_close(fd);
	errno = saved;
}

HOOK(int, dup, int fd)
{
	return is_for_library() ? libc_result(hidden_copy(fd)) : engine_dup(fd);
}

HOOK(int, dup2, int fd, int target)
{
	return engine_dup3(fd, target, -1);
}
ALIAS(__dup2, dup2);

HOOK(int, dup3, int fd, int target, int flags)
{
	return flags < 0 ? libc_result(-EINVAL) : engine_dup3(fd, target, flags);
}

HOOK(int, fcntl, int fd, int command, ...)
{
	va_list rest;

	va_start(rest, command);
	long argument = va_arg(rest, long);

	va_end(rest);
	return engine_fcntl(fd, command, argument);
}
ALIAS(fcntl64, fcntl);
ALIAS(__fcntl, fcntl);

HOOK(int, ioctl, int fd, unsigned long request, ...)
{
	va_list rest;

	va_start(rest, request);
	void *argument = va_arg(rest, void *);

	va_end(rest);
	return engine_ioctl(fd, request, argument);
}

HOOK(int, getsockopt, int fd, int level, int name, void *value, socklen_t *length)
{
	return engine_getsockopt(fd, level, name, value, length);
}

HOOK(int, setsockopt, int fd, int level, int name, const void *value, socklen_t length)
{
	return engine_setsockopt(fd, level, name, value, length);
}

HOOK(int, getsockname, int fd, struct sockaddr *address, socklen_t *length)
{
	return engine_getsockname(fd, address, length);
}

HOOK(int, getpeername, int fd, struct sockaddr *address, socklen_t *length)
{
	return engine_getpeername(fd, address, length);
}
