/*
 * Our handler of SIGSEGV and SIGBUS. It makes a user_copy fail, and treats every other such signal as the program's own
 * disposition would. The preload shows the program that disposition.
 *
 * The kernel kills a thread that faults with the signal blocked. Where the program blocks these two, the preload
 * therefore unblocks them before a copy, and acts the block out.
 */
#pragma once

#include "rstream/base/guard.h"

/* The preload does this as it starts, so that an upgrade changes no disposition. */
void fault_install(sigaction_function *real);
/* Sets guard.faults.caught, with the handler installed and this thread's mask open to it. Not in a vfork child. */
void fault_catch(sigaction_function *real);

static inline bool fault_is_signal(int number)
{
	return number == SIGSEGV || number == SIGBUS;
}

/* The program's sigaction for one of the two. A vfork child shares our memory, and so must leave no trace. */
int fault_sigaction(int number, const struct sigaction *wanted, struct sigaction *old, bool in_vfork_child,
		    sigaction_function *real);

/* Follows a change of the mask, which was `before`. Returns that as the program knows it. */
uint64_t fault_note_mask(int how, uint64_t set, uint64_t before);

/* Gives the thread the program's mask, for a new thread or program to inherit. */
void fault_restore_mask(void);
/* The same, and a signal that the program ignores is really ignored until fault_after_exec. */
void fault_before_exec(void);
void fault_after_exec(void);
/* For good, once nothing is copied any more: a seccomp filter may punish the handler's system calls. */
void fault_stop(void);

/* For a call that starts a program. */
#define WITH_PROGRAMS_SIGNALS(call)                                                                                    \
	({                                                                                                             \
		fault_before_exec();                                                                                   \
		__auto_type started = (call);                                                                          \
		fault_after_exec();                                                                                    \
		started;                                                                                               \
	})
