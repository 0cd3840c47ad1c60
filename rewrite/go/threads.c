#include "rewrite/go/threads.h"

#include <pthread.h>
#include <stdlib.h>

#include "rewrite/plan.h"

/* Go brings its own stack. This one is for libc's start and end of a thread. */
enum { STACK_SIZE = 256 << 10 };

static THREAD_LOCAL bool is_ours;
static THREAD_LOCAL void *way_out[5];

static void *do_nothing(void *unused)
{
	return unused;
}

/* With its first thread glibc takes signal 33 for itself. Go must be the last to do so. */
bool go_threads_prepare(void)
{
	pthread_t thread;

	return !pthread_create(&thread, NULL, do_nothing, NULL) && !pthread_join(thread, NULL);
}

/* Goes on after the site as clone's child would, with the registers in which Go has left its values. */
__attribute__((noinline, noreturn)) static void enter_go(const struct go_frame *frame)
{
	register long r9 __asm__("r9") = frame->call.arguments[5];
	register long r12 __asm__("r12") = frame->r12, r13 __asm__("r13") = frame->r13;

	__asm__ volatile("mov %%rsi, %%rsp\n"
			 "xor %%ebp, %%ebp\n"
			 "pxor %%xmm15, %%xmm15\n"
			 "jmp *%%rcx"
			 :
			 : "a"(0), "S"(frame->call.arguments[1]), "c"(frame->resume + SYSCALL_SIZE), "r"(r9), "r"(r12),
			   "r"(r13)
			 : "memory");
	__builtin_unreachable();
}

static void *run(void *copy)
{
	struct go_frame frame = *(struct go_frame *)copy;

	free(copy);
	is_ours = true;
	if (!__builtin_setjmp(way_out))
		enter_go(&frame);
	return NULL;
}

static int create(struct go_frame *copy)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	pthread_attr_setstacksize(&attributes, STACK_SIZE);

	int error = pthread_create(&thread, &attributes, run, copy);

	pthread_attr_destroy(&attributes);
	return error;
}

long go_threads_start(const struct go_frame *frame)
{
	struct go_frame *copy = malloc(sizeof *copy);

	if (!copy)
		return -ENOMEM;
	*copy = *frame;

	int error = create(copy);

	if (error)
		free(copy);
	return error ? -error : 1;
}

void go_threads_exit(void)
{
	if (is_ours)
		__builtin_longjmp(way_out, 1);
}
