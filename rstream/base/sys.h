/*
 * The library's own system calls. sys(read, fd, ...) returns the result or a negative errno. It leaves errno alone, is
 * no cancellation point, and passes no interposer, ours included.
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <time.h>

#include "rstream/base/common.h"
#include "rstream/base/newer_linux.h"

#define sys(name, ...) SYS_PADDED(SYS_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
#define SYS_PADDED(number, a, b, c, d, e, f, ...)                                                                      \
	sys_call(sys_dawdle(number), (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

static inline long sys_call(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__clang_analyzer__)
	/* The analyser does not see the kernel fill a buffer through assembly. */
	extern long syscall(long, ...);
	return syscall(number, a, b, c, d, e, f);
#elif defined(__x86_64__)
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return number;
#elif defined(__aarch64__)
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;

	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
	return x0;
#else
#error "fabsock runs on x86-64 and AArch64"
#endif
}

/* FABSOCK_TEST_JITTER: one call in so many comes late, as if the thread had been preempted. */
__attribute__((weak, visibility("hidden"))) uint32_t sys_jitter;

#ifdef FABSOCK_CHECKS
static inline long sys_dawdle(long number)
{
	struct timespec now = { 0 };

	if (!sys_jitter)
		return number;
	sys_call(SYS_clock_gettime, CLOCK_MONOTONIC, (long)&now, 0, 0, 0, 0);

	uint32_t dice = (uint32_t)now.tv_nsec * UINT32_C(2654435761) >> 8;

	if (dice % sys_jitter == 0)
		sys_call(SYS_nanosleep, (long)&(struct timespec){ .tv_nsec = dice % 200000 }, 0, 0, 0, 0, 0);
	return number;
}
#else
#define sys_dawdle(number) (number)
#endif

/* For less than a second. A signal may cut it short. */
static inline void sys_sleep(long nanoseconds)
{
	sys(nanosleep, &(struct timespec){ .tv_nsec = nanoseconds }, NULL);
}

/* The kernel reads the mask before it refuses the action. */
static inline bool sys_page_is_readable(uintptr_t address)
{
	enum { NO_SUCH_ACTION = -1 };
	uintptr_t page = address / SMALLEST_PAGE * SMALLEST_PAGE;

	return page && sys(rt_sigprocmask, NO_SUCH_ACTION, page, NULL, _NSIG / 8) == -EINVAL;
}

/* This process's; 0 where /proc does not tell. */
static inline unsigned sys_count_threads(void)
{
	struct stat tasks = { 0 };

	return sys(newfstatat, AT_FDCWD, "/proc/self/task", &tasks, 0) || tasks.st_nlink < 2 ? 0 : tasks.st_nlink - 2;
}

static inline bool sys_lacks_descriptors(long error)
{
	return error == -EMFILE || error == -ENFILE;
}
