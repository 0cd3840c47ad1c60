/* Included first by every file here: they define libc's own names, so its inline wrappers must stay out of the way. */
#pragma once

#undef _FORTIFY_SOURCE

#include "preload/hook.h"
#include "rstream/peer/remote/keyring.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/process.h"

/* libc's own definition of the hook that this is used in. */
#define NEXT(name) REAL_AS(typeof(hook_##name), #name)

/* libc's report of an overflow that _FORTIFY_SOURCE has caught. */
#ifdef __GLIBC__
extern void __chk_fail(void) __attribute__((noreturn));
#else
#define __chk_fail __builtin_trap
#endif

static inline void preload_check_size(size_t wanted, size_t size)
{
	if (unlikely(wanted > size))
		__chk_fail();
}

/* For a call that the service thread would disturb, or be left behind by. */
#define WITHOUT_THREAD(call)                                                                                           \
	({                                                                                                             \
		process_hand_back(REASON_PRIVILEGES, STREAMS_UNTIL_RESUME);                                            \
		__auto_type unthreaded = (call);                                                                       \
		IF_ACTIVE(keyring_review());                                                                           \
		process_resume();                                                                                      \
		unthreaded;                                                                                            \
	})

/* For one that may also put the key file out of reach. */
#define CONFINING(call)                                                                                                \
	WITHOUT_THREAD(({                                                                                              \
		IF_ACTIVE(keyring_keep());                                                                             \
		call;                                                                                                  \
	}))

/* As syscall(), but without the call where the kernel alone has to act. */
enum { NOT_OURS = -5003 };
long preload_syscall(long number, const long a[6]);
/* As sigaction(), with `real` in place of libc's. */
int preload_sigaction(int number, const struct sigaction *wanted, struct sigaction *old, sigaction_function *real);

/* Shared with syscall(). */
int hook_execve(const char *path, char *const arguments[], char *const environment[]);
long preload_prctl(long option, long a, long b, long c, long d);
long preload_seccomp(long operation, long flags, long filter);
long preload_namespace_call(long number, long a, long b, long flags);
void preload_note_limit(long process, long resource, const void *limit);
/* After a limit was set. Returns `result`. */
long preload_obey_limit(long resource, const void *limit, long result);
