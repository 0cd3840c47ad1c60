/* Sleeping inside the guard, where a signal, a cancellation and the fabric must all be minded. */
#pragma once

#include <poll.h>
#include <signal.h>

#include "rstream/wait/progress.h"

/*
 * A system call that sleeps, with no lock held and its timeout in guard.timeout. If the thread is cancelled in it,
 * `undo` runs, and the guard is left.
 */
long sleep_in_call(const long call[7], uint64_t deadline, void (*undo)(void *), void *argument);
/* The same for ppoll, with room for one more entry. The caller drives the fabric afterwards. Returns 0 or an error. */
long sleep_in_poll(struct pollfd *entries, size_t count, const sigset_t *mask, uint64_t deadline, void (*undo)(void *),
		   void *argument);
/* The same as sleep_in_call, for a caller that has taken on a duty itself. */
long sleep_on_duty(const long call[7], uint64_t deadline, enum progress_duty duty, void (*undo)(void *),
		   void *argument);
