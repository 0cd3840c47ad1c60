/* glibc's extensions for the tests on musl. A system call goes through syscall(), which the preload also hooks. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "rstream/base/newer_linux.h"

#ifdef __GLIBC__
#define EARLIEST_SECTION ".preinit_array"

/* What _FORTIFY_SOURCE turns these calls into. */
ssize_t __read_chk(int fd, void *buffer, size_t length, size_t size);
ssize_t __recv_chk(int fd, void *buffer, size_t length, size_t size, int flags);
int __poll_chk(struct pollfd *entries, nfds_t count, int timeout, size_t size);
int __dprintf_chk(int fd, int flag, const char *format, ...);
#else
#define EARLIEST_SECTION ".init_array"

static inline ssize_t call_v2(long number, int fd, const struct iovec *pieces, int count, off_t offset, int flags)
{
	return syscall(number, fd, pieces, count, offset, 0L, flags);
}

#define preadv2(...) call_v2(SYS_preadv2, __VA_ARGS__)
#define pwritev2(...) call_v2(SYS_pwritev2, __VA_ARGS__)
#define strerrorname_np strerror
#define epoll_pwait2(...) syscall(SYS_epoll_pwait2, __VA_ARGS__, sizeof(long))
#define execveat(...) syscall(SYS_execveat, __VA_ARGS__)
#define close_range(...) syscall(SYS_close_range, __VA_ARGS__)
#define closefrom(first) close_range(first, UINT_MAX, 0)
#define __read_chk(fd, buffer, length, size) read(fd, buffer, length)
#define __recv_chk(fd, buffer, length, size, flags) recv(fd, buffer, length, flags)
#define __poll_chk(entries, count, timeout, size) poll(entries, count, timeout)
#define __dprintf_chk(fd, flag, ...) dprintf(fd, __VA_ARGS__)
#define sysv_signal signal
#define W_EXITCODE(status, signal) ((status) << 8 | (signal))
#define TEMP_FAILURE_RETRY(call)                                                                                       \
	({                                                                                                             \
		long retried;                                                                                          \
		while ((retried = (call)) == -1 && errno == EINTR)                                                     \
			continue;                                                                                      \
		retried;                                                                                               \
	})
#endif
