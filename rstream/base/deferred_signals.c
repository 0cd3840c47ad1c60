#include "rstream/base/deferred_signals.h"

#include <sys/mman.h>
#include <ucontext.h>

#include "rstream/base/mask.h"

#define STACK_AUTODISARM (1U << 31) /* SS_AUTODISARM, which libc does not define */
/* ThreadSanitizer does not see a list unmapped, and would take another thread's at that address for the same. */
#define THREADS_OWN __attribute__((no_sanitize_thread))

enum { FIRST_SIZE = 4096 };

struct deferred_signals {
	size_t size, count;
	long thread; /* a fork child inherits the list, but no signal */
	struct deferred_signal signals[];
};

struct delivery {
	struct deferred_signal signal;
	handler_runner *run;
	ucontext_t context;
};

static THREAD_LOCAL struct delivery *starting;

static THREADS_OWN struct deferred_signals *enlarge(struct deferred_signals *deferred)
{
	size_t size = deferred ? 2 * deferred->size : FIRST_SIZE;
	long address = deferred ? sys(mremap, deferred, deferred->size, size, MREMAP_MAYMOVE)
				: sys(mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (address < 0)
		return NULL;
	deferred = (struct deferred_signals *)address;
	deferred->size = size;
	deferred->thread = sys(gettid);
	return deferred;
}

THREADS_OWN struct deferred_signals *deferred_add(struct deferred_signals *deferred,
						  const struct deferred_signal *signal)
{
	if (!deferred || sizeof *deferred + (deferred->count + 1) * sizeof *signal > deferred->size)
		deferred = enlarge(deferred);
	if (deferred)
		deferred->signals[deferred->count++] = *signal;
	return deferred;
}

THREADS_OWN uint64_t deferred_numbers(const struct deferred_signals *deferred)
{
	uint64_t numbers = 0;

	for (size_t i = 0; i < deferred->count; i++)
		numbers |= mask_bit(deferred->signals[i].info.si_signo);
	return numbers;
}

static void call_handler(void)
{
	struct delivery *delivery = starting;
	struct deferred_signal *signal = &delivery->signal;

	if (delivery->context.uc_stack.ss_flags & STACK_AUTODISARM)
		sys(sigaltstack, &(stack_t){ .ss_flags = SS_DISABLE }, NULL);
	mask_exchange(signal->mask);
	delivery->run(signal->handler, signal->info.si_signo, &signal->info, &delivery->context);
	mask_exchange(UINT64_MAX);
}

#ifdef __GLIBC__

static __attribute__((noinline)) void call_on_stack(const stack_t *stack)
{
	ucontext_t there, back;

	getcontext(&there);
	there.uc_stack = *stack;
	there.uc_link = &back;
	makecontext(&there, call_handler, 0);
	swapcontext(&back, &there);
}

#else

/* musl has no calls for contexts, so a handler cannot resume this one, and it needs no registers. */
#define getcontext(context) (void)(context)

#if defined(__x86_64__)
#define SWITCH_STACK "push %rbp\nmov %rsp, %rbp\nmov %rsi, %rsp\ncall *%rdi\nleave\nret\n"
#else
#define SWITCH_STACK                                                                                                   \
	"stp x29, x30, [sp, -16]!\nmov x29, sp\nmov sp, x1\nblr x0\nmov sp, x29\nldp x29, x30, [sp], 16\nret\n"
#endif

void deferred_call_below(void (*function)(void), uintptr_t top) __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n.balign 16\ndeferred_call_below:\n" SWITCH_STACK ".popsection");

static void call_on_stack(const stack_t *stack)
{
	deferred_call_below(call_handler, ((uintptr_t)stack->ss_sp + stack->ss_size) & -16);
}

#endif

static uint64_t deliver(struct delivery *delivery, uint64_t mask)
{
	ucontext_t *context = &delivery->context;
	volatile bool called = false;

	/* A handler may also return by setcontext. */
	getcontext(context);
	if (!called) {
		called = true;
		mask_store(&context->uc_sigmask, mask);
		sys(sigaltstack, NULL, &context->uc_stack);
		starting = delivery;
		if (delivery->signal.flags & SA_ONSTACK && !(context->uc_stack.ss_flags & (SS_DISABLE | SS_ONSTACK)))
			call_on_stack(&context->uc_stack);
		else
			call_handler();
	}
	starting = NULL;
	if (context->uc_stack.ss_flags & STACK_AUTODISARM)
		sys(sigaltstack, &context->uc_stack, NULL);
	return mask_of(&context->uc_sigmask);
}

THREADS_OWN uint64_t deferred_deliver(struct deferred_signals *deferred, uint64_t mask, handler_runner *run)
{
	size_t count = deferred->count;
	bool ours = deferred->thread == sys(gettid);

	for (size_t i = 0; i < count; i++) {
		struct delivery delivery = { .signal = deferred->signals[i], .run = run };

		/* Beforehand, as the handler may never return. */
		if (i == count - 1)
			sys(munmap, deferred, deferred->size);
		if (ours)
			mask = deliver(&delivery, mask);
	}
	return mask;
}
