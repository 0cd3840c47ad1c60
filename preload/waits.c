/* select, poll and epoll. */
#include "preload/preload.h"

HOOK(int, poll, struct pollfd *entries, nfds_t count, int timeout)
{
	return engine_poll(entries, count, timeout);
}
ALIAS(__poll, poll);

HOOK(int, __poll_chk, struct pollfd *entries, nfds_t count, int timeout, size_t room)
{
	preload_check_size(count, room / sizeof *entries);
	return engine_poll(entries, count, timeout);
}

HOOK(int, ppoll, struct pollfd *entries, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	return engine_ppoll(entries, count, timeout, mask);
}

HOOK(int, __ppoll_chk, struct pollfd *entries, nfds_t count, const struct timespec *timeout, const sigset_t *mask,
     size_t room)
{
	preload_check_size(count, room / sizeof *entries);
	return engine_ppoll(entries, count, timeout, mask);
}

HOOK(int, select, int count, fd_set *readers, fd_set *writers, fd_set *exceptions, struct timeval *timeout)
{
	return engine_select(count, readers, writers, exceptions, timeout);
}
ALIAS(__select, select);

HOOK(int, pselect, int count, fd_set *readers, fd_set *writers, fd_set *exceptions, const struct timespec *timeout,
     const sigset_t *mask)
{
	return engine_pselect(count, readers, writers, exceptions, timeout, mask);
}

HOOK(int, epoll_ctl, int fd, int operation, int target, struct epoll_event *event)
{
	return engine_epoll_ctl(fd, operation, target, event);
}

HOOK(int, epoll_wait, int fd, struct epoll_event *events, int capacity, int timeout)
{
	return engine_epoll_pwait(fd, events, capacity, timeout, NULL);
}

HOOK(int, epoll_pwait, int fd, struct epoll_event *events, int capacity, int timeout, const sigset_t *mask)
{
	return engine_epoll_pwait(fd, events, capacity, timeout, mask);
}

HOOK(int, epoll_pwait2, int fd, struct epoll_event *events, int capacity, const struct timespec *timeout,
     const sigset_t *mask)
{
	return engine_epoll_pwait2(fd, events, capacity, timeout, mask);
}
