#include "rstream/base/fault.h"

#include <errno.h>
#include <ucontext.h>

#include "rstream/base/deferred_signals.h"
#include "rstream/base/lock.h"
#include "rstream/base/mask.h"
#include "rstream/base/user_copy.h"

/* The kernel keeps the program's mask and its other flags. */
static const unsigned OWN_FLAGS = SA_SIGINFO | SA_RESETHAND | SA_ONSTACK | SA_RESTART;

static struct program_action {
	int number;
	_Atomic sighandler_t handler;
	_Atomic unsigned flags;
} actions[] = { { .number = SIGSEGV }, { .number = SIGBUS } };

static sigaction_function *_Atomic real_sigaction; /* set once the handler is installed */
static _Atomic bool stopped;
static struct pid_lock changing; /* a disposition */

static void on_fault(int number, siginfo_t *info, void *context);

static uint64_t both_signals(void)
{
	return mask_bit(SIGSEGV) | mask_bit(SIGBUS);
}

static struct program_action *action_of(int number)
{
	return &actions[number == SIGBUS];
}

static bool is_function(sighandler_t handler)
{
	return handler != SIG_DFL && handler != SIG_IGN;
}

/* With signals blocked, so that a handler may take the lock too. Returns the mask for end_change. */
static uint64_t begin_change(void)
{
	uint64_t mask = mask_exchange(UINT64_MAX);

	pid_lock(&changing);
	return mask;
}

static void end_change(uint64_t mask)
{
	pid_unlock(&changing);
	mask_exchange(mask);
}

static void show_as_programs(int number, struct sigaction *action)
{
	if (action->sa_sigaction != on_fault)
		return;
	action->sa_handler = action_of(number)->handler;
	action->sa_flags = (action->sa_flags & ~OWN_FLAGS) | (action_of(number)->flags & OWN_FLAGS);
}

static int install(int number, struct sigaction action, sigaction_function *real)
{
	/* A program that has looked past the hooks may put our own handler back. */
	if (action.sa_sigaction != on_fault) {
		action_of(number)->flags = action.sa_flags;
		action_of(number)->handler = action.sa_handler;
		if (!is_function(action.sa_handler))
			action.sa_flags |= SA_ONSTACK | SA_RESTART;
	}
	action.sa_sigaction = on_fault;
	action.sa_flags = (action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND;
	return real(number, &action, NULL);
}

void fault_install(sigaction_function *real)
{
	uint64_t mask = begin_change();
	struct sigaction action;
	int saved = errno;

	for (size_t i = 0; i < ARRAY_LENGTH(actions); i++)
		if (real(actions[i].number, NULL, &action) == 0 && action.sa_sigaction != on_fault)
			install(actions[i].number, action, real);
	real_sigaction = real;
	errno = saved;
	end_change(mask);
}

/* Those that only the program takes for blocked. siglongjmp and setcontext set a mask unseen, and that ends it. */
static uint64_t unblocked_under(uint64_t mask)
{
	return guard.faults.others & ~mask ? 0 : guard.faults.unblocked;
}

void fault_catch(sigaction_function *real)
{
	uint64_t both = both_signals(), before = 0;

	if (!real_sigaction)
		fault_install(real);
	if (guard_sees_handlers)
		sys(rt_sigprocmask, SIG_BLOCK, NULL, &before, sizeof before);
	guard.faults = (struct fault_mask){ .caught = true,
					    .unblocked = unblocked_under(before) | (before & both),
					    .others = before & ~both };
	/* Last, as one that is pending comes at once. */
	if (before & both)
		sys(rt_sigprocmask, SIG_UNBLOCK, &both, NULL, sizeof both);
}

int fault_sigaction(int number, const struct sigaction *wanted, struct sigaction *old, bool in_vfork_child,
		    sigaction_function *real)
{
	struct sigaction action = wanted ? *wanted : (struct sigaction){ 0 }, before = { 0 };
	uint64_t mask = in_vfork_child ? 0 : begin_change();
	int result = real(number, NULL, &before);

	show_as_programs(number, &before);
	if (!result && wanted)
		result =
			real_sigaction && !in_vfork_child ? install(number, action, real) : real(number, &action, NULL);
	if (!in_vfork_child)
		end_change(mask);
	if (!result && old)
		*old = before;
	return result;
}

uint64_t fault_note_mask(int how, uint64_t set, uint64_t before)
{
	struct fault_mask *faults = &guard.faults;
	uint64_t unblocked = unblocked_under(before);

	faults->unblocked = how == SIG_SETMASK ? 0 : unblocked & ~set;
	if (how == SIG_UNBLOCK)
		faults->others &= ~set;
	else if (set & both_signals())
		faults->caught = false;
	return before | unblocked;
}

void fault_restore_mask(void)
{
	uint64_t mask = 0;

	if (!guard.faults.unblocked || stopped)
		return;
	sys(rt_sigprocmask, SIG_BLOCK, NULL, &mask, sizeof mask);
	mask_exchange(mask | unblocked_under(mask));
	/* The rest stays true, also for the parent of a vfork child. */
	guard.faults.caught = false;
}

static bool is_ignored(const struct program_action *action)
{
	return real_sigaction && !stopped && action->handler == SIG_IGN;
}

static void uninstall(int number)
{
	struct sigaction action;

	if (real_sigaction(number, NULL, &action) || action.sa_sigaction != on_fault)
		return;
	show_as_programs(number, &action);
	real_sigaction(number, &action, NULL);
}

void fault_stop(void)
{
	fault_restore_mask();
	if (!real_sigaction)
		return;

	uint64_t mask = begin_change();

	for (size_t i = 0; i < ARRAY_LENGTH(actions); i++)
		uninstall(actions[i].number);
	stopped = true;
	end_change(mask);
}

void fault_before_exec(void)
{
	fault_restore_mask();
	for (size_t i = 0; i < ARRAY_LENGTH(actions); i++)
		if (is_ignored(&actions[i]))
			uninstall(actions[i].number);
}

void fault_after_exec(void)
{
	if (is_ignored(&actions[0]) || is_ignored(&actions[1]))
		fault_install(real_sigaction);
}

/* Whether the interrupted instruction caused it, and so will again. */
static bool is_fault(const siginfo_t *info)
{
	return info->si_code > 0 && !(info->si_signo == SIGBUS && info->si_code == BUS_MCEERR_AO);
}

static void send_again(int number, siginfo_t *info, bool to_thread)
{
	long process = sys(getpid), thread = sys(gettid);

	if (to_thread)
		sys(rt_tgsigqueueinfo, process, thread, number, info);
	else if (sys(rt_sigqueueinfo, process, number, info))
		sys(kill, process, number);
}

/* It strikes again at the interrupted instruction, so that the core and the kernel's log show that. */
static void take_default_action(int number, siginfo_t *info)
{
	const uint64_t by_default[4] = { 0 }; /* the kernel's struct sigaction */

	/* The first process of a PID namespace does not die of a signal that is merely sent. */
	if (!is_fault(info) && sys(getpid) == 1)
		return;
	mask_exchange(UINT64_MAX);
	sys(rt_sigaction, number, by_default, NULL, sizeof(uint64_t));
	/* That code also stands for a signal frame that could not be written, which is not tried again. */
	if (!is_fault(info) || info->si_code == SI_KERNEL)
		send_again(number, info, true);
}

static void leave_pending(int number, siginfo_t *info, ucontext_t *context)
{
	mask_exchange(UINT64_MAX);
	mask_store(&context->uc_sigmask, mask_of(&context->uc_sigmask) | guard.faults.unblocked);
	guard.faults = (struct fault_mask){ 0 };
	send_again(number, info, info->si_code == SI_TKILL);
}

static void on_fault(int number, siginfo_t *info, void *context)
{
	struct program_action *action = action_of(number);
	ucontext_t *state = context;

	if (is_fault(info) && user_copy_recover(context))
		return;

	bool blocked = unblocked_under(mask_of(&state->uc_sigmask)) & mask_bit(number);
	sighandler_t handler = action->handler;

	if (!blocked && is_function(handler) && action->flags & SA_RESETHAND)
		handler = atomic_exchange(&action->handler, SIG_DFL);
	if (blocked && !is_fault(info))
		leave_pending(number, info, state);
	else if (!blocked && is_function(handler))
		guard_call_handler((handler_function *)(void (*)(void))handler, number, info, context);
	else if (handler != SIG_IGN || is_fault(info))
		take_default_action(number, info);
}
