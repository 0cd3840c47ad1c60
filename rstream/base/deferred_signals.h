/*
 * Signals that the kernel has delivered and whose handlers have yet to run. There is no putting a real-time one back at
 * the head of its queue, so the handler is called as the kernel would call it. All signals are blocked around each
 * call.
 */
#pragma once

#include <signal.h>

#include "rstream/base/common.h"

typedef void handler_function(int, siginfo_t *, void *);
typedef void handler_runner(handler_function *, int, siginfo_t *, void *);

struct deferred_signal {
	siginfo_t info;
	handler_function *handler;
	int flags; /* SA_* */
	uint64_t mask; /* for the handler */
};

struct deferred_signals;

/* Appends to a list, or to NULL. Returns the list, which may have moved, or NULL if it is unchanged for lack of memory.
 */
struct deferred_signals *deferred_add(struct deferred_signals *deferred, const struct deferred_signal *signal);
uint64_t deferred_numbers(const struct deferred_signals *deferred);
/* Runs the handlers in order, and frees the list. Takes and returns the program's mask, which a handler may change. */
uint64_t deferred_deliver(struct deferred_signals *deferred, uint64_t mask, handler_runner *run);
