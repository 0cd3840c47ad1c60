#include "rstream/base/guard.h"

#include <errno.h>
#include <pthread.h>
#include <ucontext.h>

#include "rstream/base/deferred_signals.h"
#include "rstream/base/mask.h"
#include "rstream/base/sys.h"

enum { SIGNALS = 65, FIRST_QUEUED_SIGNAL = 32, LARGEST_HANDLER_STACK = 1 << 20 };

struct disposition {
	handler_function *_Atomic handler;
	_Atomic int flags;
	_Atomic uint64_t mask; /* what is blocked while the handler runs */
};

THREAD_LOCAL struct guard guard;
static struct disposition dispositions[SIGNALS];
static _Atomic uint64_t handled; /* the signals behind the trampoline */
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

/* The kernel delivers it again later, with its stack, mask and details. */
static void queue_again(int number, siginfo_t *info)
{
	long process = sys(getpid), thread = sys(gettid);

	if (dispositions[number].flags & SA_RESETHAND)
		reinstall(number);
	sys(rt_tgsigqueueinfo, process, thread, number, info);
}

/*
 * A real-time signal would go to the end of its queue, or find it full. One that comes though it is barred would come
 * back for ever: ThreadSanitizer runs handlers on a copy of the context, so the mask that is stored there has no
 * effect.
 */
static bool can_be_queued_again(int number)
{
	return number < FIRST_QUEUED_SIGNAL && !(guard.barred & mask_bit(number));
}

static bool keep(int number, const siginfo_t *info, uint64_t mask)
{
	const struct disposition *disposition = &dispositions[number];
	struct deferred_signal signal = { *info, disposition->handler, disposition->flags,
					  (mask & ~(guard.barred | guard.held)) | disposition->mask };
	struct deferred_signals *deferred = deferred_add(guard.deferred, &signal);

	if (deferred)
		guard.deferred = deferred;
	return deferred;
}

/* The kernel stacks the frames of signals that are pending together. Only the lowest has the program's mask. */
static bool is_stacked(const ucontext_t *context)
{
#if defined(__x86_64__)
	return (uintptr_t)context->uc_mcontext.gregs[REG_RIP] == (uintptr_t)trampoline;
#else
	return context->uc_mcontext.pc == (uintptr_t)trampoline;
#endif
}

static void bar_signals(int number, ucontext_t *context)
{
	uint64_t mask = mask_of(&context->uc_sigmask);

	guard.held |= mask_bit(number);
	if (!is_stacked(context)) {
		guard.barred |= (handled | guard.held) & ~mask;
		guard.masked |= guard.held & ~guard.barred;
		guard.held &= guard.barred;
	}
	mask_store(&context->uc_sigmask, mask | guard.barred | guard.held);
}

static void put_off(int number, siginfo_t *info, ucontext_t *context)
{
	uint64_t mask = mask_exchange(UINT64_MAX);

	if (can_be_queued_again(number) || !keep(number, info, mask))
		queue_again(number, info);
	bar_signals(number, context);
	if (guard.interrupted != INTERRUPT_FAIL)
		guard.interrupted = dispositions[number].flags & SA_RESTART ? INTERRUPT_RESTART : INTERRUPT_FAIL;
	guard.timeout = (struct timespec){ 0 };
}

/* libc makes cancellation asynchronous around a blocking call, unseen, and a handler inherits that. */
static void learn_cancel_type(void)
{
	int type;

	pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &type);
	if (type != PTHREAD_CANCEL_DEFERRED)
		pthread_setcanceltype(type, NULL);
}

void guard_call_handler(handler_function *handler, int number, siginfo_t *info, void *context)
{
	struct fault_mask faults = guard.faults;

	guard.faults.caught = false;
	handler(number, info, context);
	guard.faults = faults;
}

/* Whether the signal came at a system call, and at none that an allocator makes. */
static bool is_outside_allocator(const ucontext_t *context)
{
#if defined(__x86_64__)
	enum { LOWEST_ADDRESS = 1 << 22, SYSCALL_SIZE = 2 };
	const greg_t *registers = context->uc_mcontext.gregs;
	/* The instruction leaves its own end in rcx, and the call's number is lost unless it will be restarted. */
	greg_t to_end = registers[REG_RCX] - registers[REG_RIP], number = registers[REG_RAX];

	/* An allocator's calls take or give an address, and are never interrupted. */
	if (!to_end)
		return number == -EINTR || (number >= 0 && (uint64_t)(number | registers[REG_RDI]) < LOWEST_ADDRESS);
	if (to_end != SYSCALL_SIZE)
		return false;
#else
	enum { SVC = (int)0xd4000001 };
	const int *next = (const int *)context->uc_mcontext.pc;
	long number = context->uc_mcontext.regs[8];

	if (!((uintptr_t)next % SMALLEST_PAGE) || (next[-1] != SVC && next[0] != SVC))
		return false;
#endif
	return number != SYS_brk && number != SYS_mmap && number != SYS_munmap && number != SYS_mremap &&
	       number != SYS_mprotect && number != SYS_madvise;
}

static void run_handler(handler_function *handler, int number, siginfo_t *info, void *context)
{
	const char *outer = guard.handler_frame;
	enum handler_origin origin = guard.handler_origin;

	if (!guard_in_handler() || origin == ORIGIN_OUTSIDE_ALLOCATOR)
		guard.handler_origin = is_outside_allocator(context) ? ORIGIN_OUTSIDE_ALLOCATOR : ORIGIN_ANY_CODE;
	guard.handler_frame = __builtin_frame_address(0);
	guard_call_handler(handler, number, info, context);
	guard.handler_frame = outer;
	guard.handler_origin = origin;
}

/* abort ends the process as soon as the handler returns. */
static bool may_be_abort(int number, const siginfo_t *info)
{
	return number == SIGABRT && info->si_code == SI_TKILL && info->si_pid == sys(getpid);
}

static void trampoline(int number, siginfo_t *info, void *context)
{
	if (guard.depth && !may_be_abort(number, info)) {
		put_off(number, info, context);
		return;
	}
	learn_cancel_type();
	run_handler(dispositions[number].handler, number, info, context);
}

_Atomic bool guard_cancellation_used;

/*
 * pthread_cancel may have chosen to signal while the type was asynchronous. Before glibc 2.41 that signal would end the
 * thread in a provider's next libc call, even with cancellation disabled. Every cancellation point that makes a system
 * call waits for such a signal, and this one does nothing else.
 */
void guard_await_cancel_signal(void)
{
	/* Not on the stack: a cancellation would leave AddressSanitizer's marks around it behind. */
	static const struct timespec invalid = { .tv_nsec = -1 };

	if (guard_cancellation_used || !guard_sees_handlers)
		clock_nanosleep(CLOCK_MONOTONIC, 0, &invalid, NULL);
}

/* In this order, so that a handler in between finds nothing to undo. */
void guard_enter_uncancelled(void)
{
	int type;

	pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &type);
	guard_await_cancel_signal();
	guard.depth++;
	guard.cancels_at_once = false;
	guard.cancel_put_off |= type != PTHREAD_CANCEL_DEFERRED;
}

static void deliver_signals(void)
{
	uint64_t mask = mask_exchange(UINT64_MAX) & ~guard.barred, masked = guard.masked;
	struct deferred_signals *deferred = guard.deferred;

	guard.held = guard.masked = guard.barred = 0;
	guard.deferred = NULL;
	guard.interrupted = INTERRUPT_NONE;
	if (deferred) {
		masked &= ~deferred_numbers(deferred);
		mask = deferred_deliver(deferred, mask, run_handler);
	}
	mask_exchange(mask);
	if (masked) {
		mask &= ~masked;
		sys(ppoll, NULL, 0, &(struct timespec){ 0 }, &mask, sizeof mask);
	}
}

void guard_deliver(void)
{
	int saved = errno;

	if (guard.cancel_put_off) {
		guard.cancel_put_off = false;
		// NOLINTNEXTLINE(concurrency-thread-canceltype-asynchronous)
		pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	}
	if (guard.interrupted)
		deliver_signals();
	errno = saved;
}

/* A fault cannot wait: the instruction would only fault again. */
static bool can_be_put_off(int number)
{
	return number > 0 && number < SIGNALS && number != SIGSEGV && number != SIGBUS && number != SIGFPE &&
	       number != SIGILL && number != SIGTRAP && number != SIGSYS;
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
		disposition->mask = mask_of(&wanted->sa_mask) | (wanted->sa_flags & SA_NODEFER ? 0 : mask_bit(number));
		wrapped = *wanted;
		wrapped.sa_sigaction = trampoline;
		wrapped.sa_flags |= SA_SIGINFO;
		wanted = &wrapped;
	}
	if (real(number, wanted, old))
		return -1;
	if (wanted && wanted->sa_sigaction == trampoline)
		handled |= mask_bit(number);
	else if (wanted)
		handled &= ~mask_bit(number);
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

void guard_after_fork(void)
{
	if (guard.handler_origin == ORIGIN_OUTSIDE_ALLOCATOR)
		guard.handler_frame = NULL;
	else
		guard.handler_origin = ORIGIN_ANY_CODE_OF_PARENT;
}
