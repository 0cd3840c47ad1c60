/* The program's handlers go behind the guard, and libfabric gets none. Threads inherit being inside the library. */
#include "preload/preload.h"

#include <link.h>
#include <pthread.h>

#include "rstream/base/fault.h"
#include "rstream/base/mask.h"
#include "rstream/base/pool.h"
#include "rstream/socket/io.h"

/* Signals for which siginterrupt has asked that signal() leave out SA_RESTART. */
static _Atomic uint64_t interrupting;

int preload_sigaction(int number, const struct sigaction *wanted, struct sigaction *old, sigaction_function *real)
{
	if (guard.depth && !process_is_forking())
		wanted = NULL;
	if (fault_is_signal(number) && table_open)
		return fault_sigaction(number, wanted, old, table_in_vfork_child(), real);
	return guard_sigaction(number, wanted, old, real);
}

HOOK(int, sigaction, int number, const struct sigaction *wanted, struct sigaction *old)
{
	return preload_sigaction(number, wanted, old, NEXT(sigaction));
}
ALIAS(__sigaction, sigaction);

static int change_mask(typeof(sigprocmask) *real, int how, const sigset_t *set, sigset_t *old)
{
	struct fault_mask faults = guard.faults;

	if (guard.depth || !(faults.caught || faults.unblocked) || !table_open)
		return real(how, set, old);

	uint64_t named = set ? mask_of(set) : 0;
	sigset_t unwanted, *before = old ?: &unwanted;
	int error = real(how, set, before);

	if (error)
		return error;
	mask_store(before, fault_note_mask(set ? how : SIG_BLOCK, named, mask_of(before)));
	if (faults.unblocked != guard.faults.unblocked && table_in_vfork_child())
		guard.faults = faults;
	return 0;
}

HOOK(int, sigprocmask, int how, const sigset_t *set, sigset_t *old)
{
	return change_mask(NEXT(sigprocmask), how, set, old);
}

HOOK(int, pthread_sigmask, int how, const sigset_t *set, sigset_t *old)
{
	return change_mask(NEXT(pthread_sigmask), how, set, old);
}

static sighandler_t install(int number, sighandler_t handler, int flags)
{
	struct sigaction wanted = { .sa_handler = handler, .sa_flags = flags }, old;

	if (handler == SIG_ERR || number < 1 || number >= NSIG) {
		errno = EINVAL;
		return SIG_ERR;
	}
	if (flags & SA_RESTART) {
		sigaddset(&wanted.sa_mask, number);
		if (interrupting >> (number - 1) & 1)
			wanted.sa_flags &= ~SA_RESTART;
	}
	return hook_sigaction(number, &wanted, &old) ? SIG_ERR : old.sa_handler;
}

HOOK(sighandler_t, signal, int number, sighandler_t handler)
{
	return install(number, handler, SA_RESTART);
}
ALIAS(bsd_signal, signal);
ALIAS(ssignal, signal);

HOOK(sighandler_t, sysv_signal, int number, sighandler_t handler)
{
	return install(number, handler, SA_RESETHAND | SA_NODEFER);
}
ALIAS(__sysv_signal, sysv_signal);

HOOK(sighandler_t, sigset, int number, sighandler_t handler)
{
	struct sigaction current;
	sigset_t one, before;

	sigemptyset(&one);
	if (sigaddset(&one, number) || hook_sigaction(number, NULL, &current))
		return SIG_ERR;
	if (handler != SIG_HOLD && install(number, handler, 0) == SIG_ERR)
		return SIG_ERR;
	sigprocmask(handler == SIG_HOLD ? SIG_BLOCK : SIG_UNBLOCK, &one, &before);
	return sigismember(&before, number) ? SIG_HOLD : current.sa_handler;
}

HOOK(int, siginterrupt, int number, int interrupt)
{
	struct sigaction action;

	if (hook_sigaction(number, NULL, &action))
		return -1;
	if (interrupt)
		interrupting |= UINT64_C(1) << (number - 1);
	else
		interrupting &= ~(UINT64_C(1) << (number - 1));
	action.sa_flags = interrupt ? action.sa_flags & ~SA_RESTART : action.sa_flags | SA_RESTART;
	return hook_sigaction(number, &action, NULL);
}

HOOK(int, pthread_cancel, pthread_t thread)
{
	if (!guard.depth)
		guard_cancellation_used = true;
	return NEXT(pthread_cancel)(thread);
}

HOOK(int, pthread_setcanceltype, int type, int *old)
{
	int error = NEXT(pthread_setcanceltype)(type, old);

	if (!error && !guard.depth)
		guard.cancels_at_once = type == PTHREAD_CANCEL_ASYNCHRONOUS;
	return error;
}

/* The program's default may be too small for a provider, or so large that it counts against the program's limits. */
enum { PROVIDER_STACK = 1 << 20 };

struct start {
	void *(*function)(void *);
	void *argument;
};

static struct pool starts = POOL_OF(struct start);

static void *start_inside(void *pointer)
{
	struct start start = *(struct start *)pointer;

	guard_enter();
	pool_put(&starts, pointer);
	return start.function(start.argument);
}

static int add_thread_storage(struct dl_phdr_info *object, size_t size, void *total)
{
	(void)size;
	for (unsigned i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_phdr[i].p_type == PT_TLS)
			*(size_t *)total += object->dlpi_phdr[i].p_memsz + object->dlpi_phdr[i].p_align;
	return 0;
}

static size_t thread_storage_size(void)
{
	size_t total = 0;

	dl_iterate_phdr(add_thread_storage, &total);
	return total;
}

static int create_inside(typeof(pthread_create) *create, pthread_t *thread, const pthread_attr_t *attributes,
			 struct start *start)
{
	sigset_t all, before;

	/* It never leaves the guard, so a signal that it took would be put off for ever. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int error = create(thread, attributes, start_inside, start);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error;
}

/* libc takes the program's thread-local storage out of the stack. */
static int create_with_stack(typeof(pthread_create) *create, pthread_t *thread, struct start *start)
{
	pthread_attr_t attributes;
	int error = pthread_attr_init(&attributes);

	if (error)
		return error;
	pthread_attr_setstacksize(&attributes, PROVIDER_STACK + thread_storage_size());
	error = create_inside(create, thread, &attributes, start);
	pthread_attr_destroy(&attributes);
	return error;
}

HOOK(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *),
     void *argument)
{
	if (!guard.depth || process_is_forking()) {
		fault_restore_mask();
		return NEXT(pthread_create)(thread, attributes, function, argument);
	}

	struct start *start = pool_get(&starts);

	if (!start)
		return EAGAIN;
	*start = (struct start){ function, argument };
	int error = attributes ? create_inside(NEXT(pthread_create), thread, attributes, start)
			       : create_with_stack(NEXT(pthread_create), thread, start);

	if (error)
		pool_put(&starts, start);
	return error;
}
