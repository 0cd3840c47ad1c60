/*
 * The progress engine of one fabric: descriptors, timers and deferred tasks behind one epoll set.
 *
 * The loop's lock guards the fabric and every object opened from it. The only lock taken under it is that of another
 * provider's fabric, when rxd runs over one. Watches and timers never free a watch: they defer that to a task, and
 * tasks run only between events, so nothing is freed under a caller.
 */
#pragma once

#include "util/base/list.h"

#include <pthread.h>
#include <stdint.h>

#define MICROSECOND 1000ULL
#define MILLISECOND 1000000ULL
#define SECOND 1000000000ULL
#define NO_DEADLINE UINT64_MAX

struct fd_watch {
	void (*ready)(struct fd_watch *watch, uint32_t events);
	int fd;
	uint32_t events; /* none: not in the epoll set */
	bool guessable; /* `ready` may be told EPOLLIN on a guess; finding nothing then takes one system call */
};

struct loop_timer {
	void (*expired)(struct loop_timer *timer);
	uint64_t deadline; /* 0 while stopped */
	struct loop_timer *child, *sibling, *previous; /* a pairing heap */
};

struct task {
	struct list link;
	void (*run)(struct task *task);
};

struct loop {
	pthread_mutex_t lock;
	int epoll_fd;
	struct list tasks;
	struct loop_timer *timers;
	struct fd_watch clock; /* a timerfd */
	uint64_t clock_deadline;
	struct fd_watch *favourite; /* the only watch that was ready, `streak` times running */
	unsigned streak;
	uint64_t last_survey;
	bool spinning; /* progress has been driven in a tight loop since the last sleep */
};

uint64_t loop_now(void);
/* Unpredictable, and never 0. */
uint64_t random_identifier(void);

int loop_open(struct loop *loop);
void loop_close(struct loop *loop);
void loop_run_tasks(struct loop *loop);
/* Does what is ready, without blocking. When nothing is, it makes one system call. */
void loop_progress(struct loop *loop);
/* The same, but sure to look at every descriptor. */
void loop_survey(struct loop *loop);
/* Makes sure that the epoll descriptor is readable as soon as there is work. */
void loop_prepare_sleep(struct loop *loop);
int loop_watch(struct loop *loop, struct fd_watch *watch, uint32_t events);
void loop_close_watch(struct loop *loop, struct fd_watch *watch);
/* Makes the timer expire no later than `deadline`. A timer that is already due earlier stays as it is. */
void timer_start(struct loop *loop, struct loop_timer *timer, uint64_t deadline);
void timer_stop(struct loop *loop, struct loop_timer *timer);

static inline void task_init(struct task *task, void (*run)(struct task *task))
{
	list_init(&task->link);
	task->run = run;
}

static inline void task_schedule(struct loop *loop, struct task *task)
{
	if (!list_linked(&task->link))
		list_append(&loop->tasks, &task->link);
}

/* Moves tasks that were set aside on a list of their own. */
static inline void task_schedule_all(struct loop *loop, struct list *tasks)
{
	while (!list_empty(tasks))
		list_append(&loop->tasks, list_pop(tasks));
}

static inline void task_cancel(struct task *task)
{
	list_remove(&task->link);
}

static inline void loop_lock(struct loop *loop)
{
	pthread_mutex_lock(&loop->lock);
}

/* Leaves the tasks to the next call, which is how FI_MORE batches. */
static inline void loop_unlock_lazily(struct loop *loop)
{
	pthread_mutex_unlock(&loop->lock);
}

static inline void loop_unlock(struct loop *loop)
{
	if (!list_empty(&loop->tasks))
		loop_run_tasks(loop);
	pthread_mutex_unlock(&loop->lock);
}
