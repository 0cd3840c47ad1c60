/*
 * The guard marks a thread as inside the library. There, libc calls (libfabric's) pass the interposer, and the
 * program's signal handlers are put off until the guard is left: a handler that does I/O or jumps out never finds a
 * lock held or a step half done. Asynchronous cancellation is put off likewise.
 */
#pragma once

#include <errno.h>
#include <signal.h>
#include <time.h>

#include "rstream/base/common.h"

/* What the handlers that were put off mean for a call that waits. */
enum interruption { INTERRUPT_NONE, INTERRUPT_RESTART, INTERRUPT_FAIL };

/* What the running handlers have interrupted. */
enum handler_origin {
	ORIGIN_ANY_CODE,
	ORIGIN_OUTSIDE_ALLOCATOR,
	ORIGIN_ANY_CODE_OF_PARENT, /* this process was forked in the handler, and may never leave it */
};

/* A thread's mask, as far as SIGSEGV and SIGBUS go; see fault.h. */
struct fault_mask {
	volatile bool caught; /* a fault in user_copy would reach our handler */
	uint64_t unblocked; /* by us, though the program has blocked them */
	uint64_t others; /* what else it had blocked then */
};

struct guard {
	volatile unsigned depth;
	volatile enum interruption interrupted;
	bool vforked; /* a vfork child ran on this thread, and its descriptors are not the table's */
	bool touched_kernel; /* this thread may have made another descriptor ready */
	volatile bool cancels_at_once; /* the thread's cancellation type is asynchronous; the preload keeps track */
	volatile bool cancel_put_off; /* it was, and will be when the guard is left */
	volatile uint64_t held; /* signals put off, blocked until the guard is left */
	volatile uint64_t masked; /* signals put off that only a call's own mask let in */
	volatile uint64_t barred; /* `held`, and the other handled signals, which wait their turn in the kernel */
	struct deferred_signals *volatile deferred; /* those among `held` and `masked` that the kernel does not queue */
	struct timespec timeout; /* of the coming sleep; a signal zeroes it, so none is slept through */
	const char *handler_frame;
	enum handler_origin handler_origin;
	struct fault_mask faults;
};

extern THREAD_LOCAL struct guard guard;

void guard_enter_uncancelled(void);
void guard_deliver(void);

static inline void guard_enter(void)
{
	if (unlikely(guard.cancels_at_once))
		guard_enter_uncancelled();
	else
		guard.depth++;
	atomic_signal_fence(memory_order_seq_cst);
}

/* Runs the cancellation and the handlers that were put off, and so may never return. */
static inline void guard_leave(void)
{
	atomic_signal_fence(memory_order_seq_cst);
	if (--guard.depth == 0 && unlikely(guard.interrupted | guard.cancel_put_off))
		guard_deliver();
}

/* Evaluates it inside the guard, and keeps errno. */
#define PROCESS_GUARDED(action)                                                                                        \
	do {                                                                                                           \
		int guarded_errno = errno;                                                                             \
		guard_enter();                                                                                         \
		action;                                                                                                \
		errno = guarded_errno;                                                                                 \
		guard_leave();                                                                                         \
	} while (0)

typedef int sigaction_function(int, const struct sigaction *, struct sigaction *);

/* sigaction, with the program's handler installed behind the guard. */
int guard_sigaction(int number, const struct sigaction *wanted, struct sigaction *old, sigaction_function *real);
/* Calls a handler of the program's, which has a mask of its own until it returns. */
void guard_call_handler(void (*handler)(int, siginfo_t *, void *), int number, siginfo_t *info, void *context);
bool guard_has_handlers(void);
/* Set by the preload, through which every handler is installed. */
extern bool guard_sees_handlers;
bool guard_in_handler(void);
/* In a fork child. One that was forked in a handler counts as outside it, if its heap is known to be whole. */
void guard_after_fork(void);

/* Set by the preload at the first pthread_cancel. Until then no call needs to look for one. */
extern _Atomic bool guard_cancellation_used;
/* A cancellation point, for a thread that has just made its cancellation deferred and holds no lock. */
void guard_await_cancel_signal(void);
