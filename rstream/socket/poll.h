/* The wait behind poll and select. */
#pragma once

#include <poll.h>
#include <signal.h>

#include "rstream/base/common.h"

struct poll_request {
	struct pollfd *entries;
	nfds_t count;
	uint64_t deadline;
	const sigset_t *mask;
	/* The program's own call, for when no stream in it is engaged. Returns a count or a negative errno. */
	long (*in_kernel)(struct poll_request *request);
	bool served; /* `entries` has the answer */
	bool selecting; /* a hang-up counts only for an entry that is read */
};

/* Outside the guard. Returns a count or a negative errno. */
long poll_run(struct poll_request *request);

/* Memory for one call, from the stack if `size` is small enough to be `near`. Outside the guard; NULL when there is
 * none. */
void *poll_scratch_get(size_t size, void *near, size_t near_size);
void poll_scratch_put(void *scratch, const void *near);

/* Inside the guard: whether a handler that was put off should end a wait with this mask, or NULL. */
bool poll_is_interrupted(const sigset_t *mask);
/* Inside the guard: the error of a sleep with this mask, or 0. A signal that the mask keeps out is none. */
long poll_error_of_sleep(long result, const sigset_t *mask);

/* Closes what idle pollers keep. */
void poll_close_spares(void);
void poll_forget(void);
