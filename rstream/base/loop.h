/* The service thread's event loop. Only that thread may call in here, except where a comment says otherwise. */
#pragma once

#include "rstream/base/common.h"

struct source {
	void (*ready)(struct source *source, uint32_t events);
};

/* Zeroed, with `fire` set, it is ready for use. */
struct timer {
	void (*fire)(struct timer *timer);
	uint64_t due;
	struct timer **slot; /* what points at it in the heap; NULL when not scheduled */
	struct timer *child, *sibling;
};

struct job {
	void (*run)(struct job *job);
	struct job *next;
	_Atomic bool posted;
};

/* epoll_ctl, with EPOLL* events and a negative errno. Any thread may call these three while the loop is open. */
int loop_watch(int fd, uint32_t events, struct source *source);
int loop_rewatch(int fd, uint32_t events, struct source *source);
void loop_unwatch(int fd);
/* Unwatches and closes a hidden descriptor, if it is not -1. The source is not called again, and may be freed. */
void loop_drop(int *fd, struct source *source);
/* The same for a source whose descriptor has been deferred, and is closed otherwise. */
void loop_silence(struct source *source);

/* Schedules or moves a timer; NEVER cancels it. */
void loop_schedule(struct timer *timer, uint64_t due);
/* Any thread, while the loop is open: runs the job once on the service thread. */
void loop_post(struct job *job);

/* Any thread. */
bool loop_is_this_thread(void);

int loop_open(void);
/* Waits for events, and serves them. */
void loop_turn(void);
void loop_close(void);
void loop_forget(void);
