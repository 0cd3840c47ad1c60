#include "rewrite/go/calls.h"

#include <asm/prctl.h>
#include <sched.h>

#include "rewrite/go/own_file.h"
#include "rewrite/go/threads.h"
#include "rstream/base/mask.h"

THREAD_LOCAL bool go_calls_may_vfork;

bool go_calls_in_vfork_child(void)
{
	return go_calls_may_vfork = rewriter_host->in_vfork_child();
}

struct kernel_sigaction {
	sighandler_t handler;
	uint64_t flags;
	void (*restorer)(void);
	uint64_t mask;
};

static struct sigaction from_kernel(const struct kernel_sigaction *action)
{
	struct sigaction result = { .sa_handler = action->handler,
				    .sa_flags = (int)action->flags,
				    .sa_restorer = action->restorer };

	mask_store(&result.sa_mask, action->mask);
	return result;
}

static struct kernel_sigaction to_kernel(const struct sigaction *action)
{
	return (struct kernel_sigaction){ action->sa_handler, (unsigned)action->sa_flags, action->sa_restorer,
					  mask_of(&action->sa_mask) };
}

/* libc's would refuse signal 33, by which Go makes each thread repeat a call such as setuid. */
static int raw_sigaction(int number, const struct sigaction *wanted, struct sigaction *old)
{
	struct kernel_sigaction action = wanted ? to_kernel(wanted) : (struct kernel_sigaction){ 0 }, before = { 0 };

	if (sys(rt_sigaction, number, wanted ? &action : NULL, &before, sizeof action.mask))
		return -1;
	if (old)
		*old = from_kernel(&before);
	return 0;
}

/* A vfork child resets its handlers, which must leave the parent's records alone. An error is the kernel's to name. */
static bool change_handler(struct site_call *call)
{
	const struct kernel_sigaction *wanted = (const void *)call->arguments[1];
	struct kernel_sigaction *old = (void *)call->arguments[2];

	if (go_calls_may_vfork || call->arguments[3] != sizeof wanted->mask)
		return false;

	struct sigaction action = wanted ? from_kernel(wanted) : (struct sigaction){ 0 }, before;

	if (rewriter_host->sigaction((int)call->arguments[0], wanted ? &action : NULL, &before, raw_sigaction))
		return false;
	if (old)
		*old = to_kernel(&before);
	call->number = 0;
	return true;
}

/* The thread pointer stays libc's. Go stores 0x123 below it, and then expects that below the address it asked for. */
static bool keep_thread_pointer(struct site_call *call)
{
	static bool done;

	if (done || call->arguments[0] != ARCH_SET_FS)
		return false;
	((uint64_t *)call->arguments[1])[-1] = 0x123;
	call->number = 0;
	return done = true;
}

bool go_calls_serve(struct go_frame *frame)
{
	struct site_call *call = &frame->call;

	switch (call->number) {
	case SYS_arch_prctl:
		return keep_thread_pointer(call);
	case SYS_rt_sigaction:
		return change_handler(call);
	case SYS_exit:
		go_threads_exit();
		return false;
	case SYS_clone:
		if (call->arguments[0] & CLONE_THREAD) {
			call->number = go_threads_start(frame);
			return true;
		}
		__attribute__((fallthrough));
	case SYS_clone3:
	case SYS_vfork:
		if (rewriter_host->serve(call))
			return true;
		go_calls_may_vfork = true;
		return false;
	default:
		return own_file_serve(call) || rewriter_host->serve(call);
	}
}
