#include "rstream/base/guard.h"

#include <errno.h>
#include <ucontext.h>

#include "rstream/base/sys.h"

enum { SIGNALS = 65, LARGEST_HANDLER_STACK = 1 << 20 };

typedef void handler_function(int, siginfo_t *, void *);

struct disposition {
	handler_function *_Atomic handler;
	_Atomic int flags;
};

THREAD_LOCAL struct guard guard;
static struct disposition dispositions[SIGNALS];
static sigaction_function *_Atomic real_sigaction;

static void trampoline(int number, siginfo_t *info, void *context);

/* The kernel reset a one-shot handler on the delivery that is being put off. */
static void reinstall(int number)
{
	struct sigaction action;

	if (real_sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL) {
		action.sa_sigaction = trampoline;
		real_sigaction(number, &action, NULL);
	}
}

/* Queues the signal again, blocked, so that the kernel itself delivers it later with its stack, mask and details. */
static void put_off(int number, siginfo_t *info, ucontext_t *context)
{
	int flags = dispositions[number].flags;
	uint64_t bit = UINT64_C(1) << (number - 1);
	long process = sys(getpid), thread = sys(gettid);

	sys(rt_sigprocmask, SIG_BLOCK, &bit, NULL, sizeof bit);
	if (flags & SA_RESETHAND)
		reinstall(number);
	sys(rt_tgsigqueueinfo, process, thread, number, info);
	if (sigismember(&context->uc_sigmask, number)) {
		guard.masked |= bit;
	} else {
		sigaddset(&context->uc_sigmask, number);
		guard.held |= bit;
	}
	if (guard.interrupted != INTERRUPT_FAIL)
		guard.interrupted = flags & SA_RESTART ? INTERRUPT_RESTART : INTERRUPT_FAIL;
	guard.timeout = (struct timespec){ 0 };
}

static void trampoline(int number, siginfo_t *info, void *context)
{
	const char *outer = guard.handler_frame;

	if (guard.depth) {
		put_off(number, info, context);
		return;
	}
	guard.handler_frame = __builtin_frame_address(0);
	dispositions[number].handler(number, info, context);
	guard.handler_frame = outer;
}

void guard_deliver(void)
{
	uint64_t held = guard.held, masked = guard.masked, mask;
	int saved = errno;

	guard.held = guard.masked = 0;
	guard.interrupted = INTERRUPT_NONE;
	sys(rt_sigprocmask, SIG_UNBLOCK, &held, &mask, sizeof held);
	if (masked) {
		mask &= ~(held | masked);
		sys(ppoll, NULL, 0, &(struct timespec){ 0 }, &mask, sizeof mask);
	}
	errno = saved;
}

/* A fault cannot wait: the instruction would only fault again. */
static bool can_be_put_off(int number)
{
	return number > 0 && number < SIGNALS && number != SIGSEGV && number != SIGBUS && number != SIGFPE &&
	       number != SIGILL && number != SIGTRAP && number != SIGSYS && number != SIGABRT;
}

int guard_sigaction(int number, const struct sigaction *wanted, struct sigaction *old, sigaction_function *real)
{
	if (!can_be_put_off(number))
		return real(number, wanted, old);

	struct disposition *disposition = &dispositions[number];
	handler_function *old_handler = disposition->handler;
	int old_flags = disposition->flags;
	struct sigaction wrapped;

	if (wanted && wanted->sa_handler != SIG_DFL && wanted->sa_handler != SIG_IGN &&
	    wanted->sa_sigaction != trampoline) {
		real_sigaction = real;
		disposition->handler = wanted->sa_sigaction;
		disposition->flags = wanted->sa_flags;
		wrapped = *wanted;
		wrapped.sa_sigaction = trampoline;
		wrapped.sa_flags |= SA_SIGINFO;
		wanted = &wrapped;
	}
	if (real(number, wanted, old))
		return -1;
	if (old && old->sa_sigaction == trampoline) {
		old->sa_sigaction = old_handler;
		old->sa_flags = (old->sa_flags & ~SA_SIGINFO) | (old_flags & SA_SIGINFO);
	}
	return 0;
}

bool guard_sees_handlers;

bool guard_has_handlers(void)
{
	return load_relaxed(&real_sigaction);
}

/* A handler that jumped out leaves its mark behind; a frame above it shows that. */
bool guard_in_handler(void)
{
	if ((uintptr_t)guard.handler_frame - (uintptr_t)__builtin_frame_address(0) > LARGEST_HANDLER_STACK)
		guard.handler_frame = NULL;
	return guard.handler_frame;
}
