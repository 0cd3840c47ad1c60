/* syscall(), for the calls that have a hook under their own name. It may run before any constructor, inside malloc. */
#include "preload/preload.h"

#include <dlfcn.h>
#include <linux/aio_abi.h>
#include <linux/sched.h>
#include <stdarg.h>

#include "preload/uring.h"
#include "rstream/base/clock.h"
#include "rstream/base/fault.h"
#include "rstream/base/sys.h"
#include "rstream/peer/fdinfo.h"

enum { LAST_ERRNO = 4095 };

#define P(argument) ((void *)(argument))

static long transfer(long number, const long a[6])
{
	switch (number) {
	case SYS_read:
		return engine_read(a[0], P(a[1]), a[2]);
	case SYS_readv:
		return engine_readv(a[0], P(a[1]), a[2]);
	case SYS_preadv2:
		return engine_preadv2(a[0], P(a[1]), a[2], a[3], a[5]);
	case SYS_recvfrom:
		return engine_recvfrom(a[0], P(a[1]), a[2], a[3], P(a[4]), P(a[5]));
	case SYS_recvmsg:
		return engine_recvmsg(a[0], P(a[1]), a[2]);
	case SYS_recvmmsg:
		return engine_recvmmsg(a[0], P(a[1]), a[2], a[3], P(a[4]));
	case SYS_write:
		return engine_write(a[0], P(a[1]), a[2]);
	case SYS_writev:
		return engine_writev(a[0], P(a[1]), a[2]);
	case SYS_pwritev2:
		return engine_pwritev2(a[0], P(a[1]), a[2], a[3], a[5]);
	case SYS_sendto:
		return engine_sendto(a[0], P(a[1]), a[2], a[3], P(a[4]), a[5]);
	case SYS_sendmsg:
		return engine_sendmsg(a[0], P(a[1]), a[2]);
	case SYS_sendmmsg:
		return engine_sendmmsg(a[0], P(a[1]), a[2], a[3]);
	case SYS_sendfile:
		return engine_sendfile(a[0], a[1], P(a[2]), a[3]);
	case SYS_splice:
		return engine_splice(a[0], P(a[1]), a[2], P(a[3]), a[4], a[5]);
	default:
		return NOT_OURS;
	}
}

static long descriptor(long number, const long a[6])
{
	switch (number) {
	case SYS_socket:
		return engine_socket(a[0], a[1], a[2]);
	case SYS_listen:
		return engine_listen(a[0], a[1]);
	case SYS_accept:
		return engine_accept4(a[0], P(a[1]), P(a[2]), -1);
	case SYS_accept4:
		return (int)a[3] < 0 ? NOT_OURS : engine_accept4(a[0], P(a[1]), P(a[2]), a[3]);
	case SYS_connect:
		return engine_connect(a[0], P(a[1]), a[2]);
	case SYS_shutdown:
		return engine_shutdown(a[0], a[1]);
	case SYS_close:
		return engine_close(a[0]);
	case SYS_close_range:
		return engine_close_range(a[0], a[1], a[2]);
	case SYS_dup:
		return engine_dup(a[0]);
#ifdef SYS_dup2
	case SYS_dup2:
		return engine_dup3(a[0], a[1], -1);
#endif
	case SYS_dup3:
		return (int)a[2] < 0 ? NOT_OURS : engine_dup3(a[0], a[1], a[2]);
	case SYS_fcntl:
		return engine_fcntl(a[0], a[1], a[2]);
	case SYS_ioctl:
		return engine_ioctl(a[0], a[1], P(a[2]));
	case SYS_getsockname:
		return engine_getsockname(a[0], P(a[1]), P(a[2]));
	case SYS_getpeername:
		return engine_getpeername(a[0], P(a[1]), P(a[2]));
	case SYS_getsockopt:
		return engine_getsockopt(a[0], a[1], a[2], P(a[3]), P(a[4]));
	case SYS_setsockopt:
		return engine_setsockopt(a[0], a[1], a[2], P(a[3]), a[4]);
	default:
		return NOT_OURS;
	}
}

/* The raw ppoll and pselect6 write back the time that is left. */
static long with_time_left(long result, struct timespec *timeout, uint64_t deadline)
{
	if (timeout && clock_is_valid(timeout) && deadline != NEVER)
		*timeout = clock_timespec(clock_left(deadline));
	return result;
}

static uint64_t deadline_to_write_back(long number, const long a[6])
{
	if (number == SYS_ppoll)
		return clock_deadline(P(a[2]));
	return number == SYS_pselect6 ? clock_deadline(P(a[4])) : 0;
}

static long waiting(long number, const long a[6])
{
	uint64_t deadline = deadline_to_write_back(number, a);

	switch (number) {
#ifdef SYS_poll
	case SYS_poll:
		return engine_poll(P(a[0]), (unsigned)a[1], a[2]);
	case SYS_select:
		return engine_select(a[0], P(a[1]), P(a[2]), P(a[3]), P(a[4]));
	case SYS_epoll_create:
		return (int)a[0] > 0 ? engine_epoll_create1(0) : NOT_OURS;
	case SYS_epoll_wait:
		return engine_epoll_pwait(a[0], P(a[1]), a[2], a[3], NULL);
#endif
	case SYS_ppoll:
		return with_time_left(engine_ppoll(P(a[0]), (unsigned)a[1], P(a[2]), P(a[3])), P(a[2]), deadline);
	case SYS_pselect6:
		return with_time_left(
			engine_pselect(a[0], P(a[1]), P(a[2]), P(a[3]), P(a[4]), a[5] ? *(void **)a[5] : NULL), P(a[4]),
			deadline);
	case SYS_epoll_create1:
		return engine_epoll_create1(a[0]);
	case SYS_epoll_ctl:
		return engine_epoll_ctl(a[0], a[1], a[2], P(a[3]));
	case SYS_epoll_pwait:
		return engine_epoll_pwait(a[0], P(a[1]), a[2], a[3], P(a[4]));
	case SYS_epoll_pwait2:
		return engine_epoll_pwait2(a[0], P(a[1]), a[2], P(a[3]), P(a[4]));
	default:
		return NOT_OURS;
	}
}

static long raw(long number, const long a[6])
{
	long result = sys_call(number, a[0], a[1], a[2], a[3], a[4], a[5]);

	return result < 0 && result >= -LAST_ERRNO ? libc_result(result) : result;
}

/* Behaves as fork when the flags say no more than that. A vfork child makes its calls through the hooks. */
static long raw_fork(long number, const long a[6], uint64_t flags, uint64_t stack)
{
	bool is_vfork = (flags & (CLONE_VM | CLONE_VFORK | CLONE_FILES)) == (CLONE_VM | CLONE_VFORK);
	bool is_fork = !(flags & (CLONE_VM | CLONE_FILES)) && !stack;

	if (is_fork ? flags & CLONE_NEWNET : !is_vfork)
		process_hand_back(REASON_SHARED, STREAMS_FOR_GOOD);
	if (!is_fork)
		return NOT_OURS;
	process_before_fork();
	long child = raw(number, a);

	if (child)
		process_after_fork_in_parent();
	else
		process_after_fork_in_child();
	return child;
}

static long process(long number, const long a[6])
{
	switch (number) {
#ifdef SYS_fork
	case SYS_fork:
		return raw_fork(number, a, 0, 0);
#endif
	case SYS_clone:
		return raw_fork(number, a, a[0], a[1]);
	case SYS_clone3: {
		/* The words of struct clone_args, which older headers lack. */
		enum { FLAGS = 0, STACK = 5 };
		const uint64_t *words = P(a[0]);

		return words && (size_t)a[1] > STACK * sizeof *words ? raw_fork(number, a, words[FLAGS], words[STACK])
								     : NOT_OURS;
	}
	case SYS_exit_group:
		process_exit();
		return NOT_OURS;
	case SYS_execve:
		return hook_execve(P(a[0]), P(a[1]), P(a[2]));
	case SYS_execveat: {
		struct borrower unknown = { 0 };

		process_exec(&unknown);
		long failed = WITH_PROGRAMS_SIGNALS(raw(number, a));

		process_exec_failed(&unknown);
		return failed;
	}
	case SYS_io_submit:
		for (long i = 0; a[2] && i < a[1]; i++)
			process_pin_descriptor(((struct iocb **)a[2])[i]->aio_fildes, REASON_ASYNC_IO);
		return NOT_OURS;
	case SYS_pidfd_getfd:
		/* If it is another process's descriptor, ours of that number only loses its speed. */
		process_pin_descriptor(a[1], REASON_PASSED);
		return NOT_OURS;
	case SYS_io_uring_setup:
		/* libuv only batches its epoll_ctl calls that way, and does without. */
		if (dlsym(RTLD_DEFAULT, "uv_version"))
			return libc_result(-ENOSYS);
		return libc_result(uring_setup(a[0], a[1]));
	case SYS_io_uring_enter:
		uring_before_enter(a[0], a[1], a[3]);
		return NOT_OURS;
	case SYS_io_uring_register:
		uring_before_register(a[1], P(a[2]), a[3]);
		return NOT_OURS;
	default:
		return NOT_OURS;
	}
}

static long privilege(long number, const long a[6])
{
	switch (number) {
	case SYS_setuid:
	case SYS_setgid:
	case SYS_setreuid:
	case SYS_setregid:
	case SYS_setresuid:
	case SYS_setresgid:
	case SYS_setgroups:
	case SYS_capset:
		return WITHOUT_THREAD(raw(number, a));
	case SYS_chroot:
	case SYS_landlock_restrict_self:
		IF_ACTIVE(fdinfo_keep());
		return CONFINING(raw(number, a));
	case SYS_unshare:
		return preload_namespace_call(number, a[0], 0, (int)a[0]);
	case SYS_setns:
		return preload_namespace_call(number, a[0], a[1], (int)a[1]);
	case SYS_prctl:
		return preload_prctl(a[0], a[1], a[2], a[3], a[4]);
	case SYS_seccomp:
		return preload_seccomp((unsigned)a[0], (unsigned)a[1], a[2]);
	case SYS_setrlimit:
		preload_note_limit(0, a[0], P(a[1]));
		return preload_obey_limit(a[0], P(a[1]), raw(number, a));
	case SYS_prlimit64:
		preload_note_limit(a[0], a[1], P(a[2]));
		return preload_obey_limit(a[1], P(a[2]), raw(number, a));
	default:
		return NOT_OURS;
	}
}

long preload_syscall(long number, const long a[6])
{
	static long (*const families[])(long, const long[6]) = { transfer, descriptor, waiting, process, privilege };

	for (size_t i = 0;
	     number != SYS_futex && load_relaxed(&table_open) && !guard.depth && i < ARRAY_LENGTH(families); i++) {
		long result = families[i](number, a);

		if (result != NOT_OURS)
			return result;
	}
	return NOT_OURS;
}

HOOK(__attribute__((no_sanitize_address)) long, syscall, long number, ...)
{
	long a[6];
	va_list rest;

	va_start(rest, number);
	for (size_t i = 0; i < ARRAY_LENGTH(a); i++)
		a[i] = va_arg(rest, long);
	va_end(rest);

	long result = preload_syscall(number, a);

	return result == NOT_OURS ? raw(number, a) : result;
}
