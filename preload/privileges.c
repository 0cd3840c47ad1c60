/* Calls that a second thread would disturb, or that take away what the library needs. */
#include "preload/preload.h"

#include <linux/seccomp.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "rstream/peer/fdinfo.h"

/* Each takes at most three integers or pointers. */
#define UNTHREADED_HOOK(name)                                                                                          \
	HOOK(int, name, long a, long b, long c)                                                                        \
	{                                                                                                              \
		return WITHOUT_THREAD(NEXT(name)(a, b, c));                                                            \
	}

UNTHREADED_HOOK(setuid)
UNTHREADED_HOOK(setgid)
UNTHREADED_HOOK(seteuid)
UNTHREADED_HOOK(setegid)
UNTHREADED_HOOK(setreuid)
UNTHREADED_HOOK(setregid)
UNTHREADED_HOOK(setresuid)
UNTHREADED_HOOK(setresgid)
UNTHREADED_HOOK(setgroups)
UNTHREADED_HOOK(initgroups)
UNTHREADED_HOOK(capset)

HOOK(int, chroot, const char *path)
{
	IF_ACTIVE(fdinfo_keep());
	return CONFINING(NEXT(chroot)(path));
}

long preload_namespace_call(long number, long a, long b, long flags)
{
	/* The thread goes on with descriptors that the table cannot follow. */
	if (flags & CLONE_FILES)
		process_hand_back(REASON_SHARED, STREAMS_FOR_GOOD);
	/* A relative that owns a socket of ours cannot be asked for it from another network. */
	if (flags & CLONE_NEWNET || (number == SYS_setns && !flags))
		process_claim_all();
	if (flags & CLONE_NEWNS || (number == SYS_setns && !flags))
		return libc_result(CONFINING(sys_call(number, a, b, 0, 0, 0, 0)));
	return libc_result(WITHOUT_THREAD(sys_call(number, a, b, 0, 0, 0, 0)));
}

HOOK(int, unshare, int flags)
{
	return preload_namespace_call(SYS_unshare, flags, 0, flags);
}

HOOK(int, setns, int fd, int type)
{
	return preload_namespace_call(SYS_setns, fd, type, type);
}

/* Libraries probe for seccomp with no filter, or with flags that strict mode refuses. */
long preload_seccomp(long operation, long flags, long filter)
{
	if (operation == SECCOMP_SET_MODE_STRICT ? !flags : operation == SECCOMP_SET_MODE_FILTER && filter)
		process_hand_back(REASON_SECCOMP, EVERYTHING_FOR_GOOD);
	return libc_result(sys(seccomp, operation, flags, filter));
}

/*
 * Each of HAProxy's threads forbids new privileges and then new threads. The service thread, which never runs a
 * program, must not be joined for the first once it could not be started again, nor be away when the second is due.
 */
static _Atomic bool threads_ending;
static _Atomic unsigned forbidding;

static long forbid_new_privileges(long a, long b, long c, long d)
{
	forbidding++;
	long result = threads_ending ? sys(prctl, PR_SET_NO_NEW_PRIVS, a, b, c, d)
				     : WITHOUT_THREAD(sys(prctl, PR_SET_NO_NEW_PRIVS, a, b, c, d));

	forbidding--;
	return libc_result(result);
}

static void keep_thread(void)
{
	const struct timespec moment = clock_timespec(MILLISECOND);

	threads_ending = true;
	for (uint64_t deadline = clock_now() + SECOND; forbidding && clock_left(deadline);)
		sys(nanosleep, &moment);
	process_keep_thread();
}

long preload_prctl(long option, long a, long b, long c, long d)
{
	switch ((int)option) {
	case PR_SET_SECCOMP:
		if ((int)a == SECCOMP_MODE_STRICT || b)
			process_hand_back(REASON_SECCOMP, EVERYTHING_FOR_GOOD);
		break;
	case PR_SET_NO_NEW_PRIVS:
		return forbid_new_privileges(a, b, c, d);
	case PR_SET_KEEPCAPS:
	case PR_SET_SECUREBITS:
	case PR_CAPBSET_DROP:
	case PR_CAP_AMBIENT:
		return libc_result(WITHOUT_THREAD(sys(prctl, option, a, b, c, d)));
	default:
		break;
	}
	return libc_result(sys(prctl, option, a, b, c, d));
}

HOOK(int, prctl, int option, ...)
{
	va_list rest;

	va_start(rest, option);
	long a = va_arg(rest, long), b = va_arg(rest, long), c = va_arg(rest, long), d = va_arg(rest, long);

	va_end(rest);
	return preload_prctl(option, a, b, c, d);
}

void preload_note_limit(long process, long resource, const void *limit)
{
	if ((int)resource == RLIMIT_NPROC && limit && ((const struct rlimit *)limit)->rlim_cur <= 1 &&
	    (!(int)process || (int)process == getpid()))
		keep_thread();
}

HOOK(int, setrlimit, int resource, const struct rlimit *limit)
{
	preload_note_limit(0, resource, limit);
	return preload_obey_limit(resource, limit, NEXT(setrlimit)(resource, limit));
}
ALIAS(setrlimit64, setrlimit);

HOOK(int, prlimit, pid_t process, int resource, const struct rlimit *limit, struct rlimit *old)
{
	preload_note_limit(process, resource, limit);
	return preload_obey_limit(resource, limit, NEXT(prlimit)(process, resource, limit, old));
}
ALIAS(prlimit64, prlimit);
