#include "rstream/base/loop.h"

#include <errno.h>
#include <limits.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

enum { BATCH = 64 };

static struct service_loop {
	int epoll_fd, doorbell;
	struct job *_Atomic jobs;
	struct timer *earliest; /* the root of a pairing heap, which needs no memory but the timers */
	int batch_length;
} loop = { .epoll_fd = -1, .doorbell = -1 };
static struct epoll_event batch[BATCH];
static THREAD_LOCAL bool turning;

static int control(int operation, int fd, uint32_t events, struct source *source)
{
	struct epoll_event event = { .events = events, .data.ptr = source };

	return sys(epoll_ctl, loop.epoll_fd, operation, fd, &event);
}

/* The kernel orders a source's making before its first event. This says so in the language's terms. */
static _Atomic unsigned sources_published;

int loop_watch(int fd, uint32_t events, struct source *source)
{
	sources_published++;
	return control(EPOLL_CTL_ADD, fd, events, source);
}

int loop_rewatch(int fd, uint32_t events, struct source *source)
{
	return control(EPOLL_CTL_MOD, fd, events, source);
}

void loop_unwatch(int fd)
{
	control(EPOLL_CTL_DEL, fd, 0, NULL);
}

void loop_drop(int *fd, struct source *source)
{
	if (*fd < 0)
		return;
	loop_unwatch(*fd);
	hidden_close(fd);
	loop_silence(source);
}

void loop_silence(struct source *source)
{
	for (int i = 0; i < loop.batch_length; i++)
		if (batch[i].data.ptr == source)
			batch[i].data.ptr = NULL;
}

static void place(struct timer *timer, struct timer **slot)
{
	*slot = timer;
	if (timer)
		timer->slot = slot;
}

/* Joins two heaps, either of which may be empty. The root's sibling and slot are left to the caller. */
static struct timer *meld(struct timer *one, struct timer *other)
{
	if (!one || !other)
		return one ?: other;

	struct timer *root = other->due < one->due ? other : one, *child = root == one ? other : one;

	place(root->child, &child->sibling);
	place(child, &root->child);
	return root;
}

/* In pairs first, and then from the last pair back, which is what keeps the heap shallow. */
static struct timer *meld_siblings(struct timer *first)
{
	struct timer *pairs = NULL, *root = NULL, *next;

	for (; first; first = next) {
		next = first->sibling ? first->sibling->sibling : NULL;

		struct timer *pair = meld(first, first->sibling);

		pair->sibling = pairs;
		pairs = pair;
	}
	for (; pairs; pairs = next) {
		next = pairs->sibling;
		root = meld(root, pairs);
	}
	return root;
}

static void add_to_heap(struct timer *timers)
{
	place(meld(loop.earliest, timers), &loop.earliest);
	if (loop.earliest)
		loop.earliest->sibling = NULL;
}

void loop_schedule(struct timer *timer, uint64_t due)
{
	if (timer->slot) {
		place(timer->sibling, timer->slot);
		add_to_heap(meld_siblings(timer->child));
	}
	timer->due = due;
	timer->slot = NULL;
	timer->child = NULL;
	if (due != NEVER)
		add_to_heap(timer);
}

void loop_post(struct job *job)
{
	if (atomic_exchange(&job->posted, true))
		return;

	struct job *first = load_relaxed(&loop.jobs);

	do
		job->next = first;
	while (!atomic_compare_exchange_weak(&loop.jobs, &first, job));
	/* The loop's own thread looks at the jobs before it sleeps. */
	if (!first && !turning)
		sys(write, loop.doorbell, &(uint64_t){ 1 }, sizeof(uint64_t));
}

static void run_jobs(void)
{
	struct job *oldest = NULL, *next;

	for (struct job *job = atomic_exchange(&loop.jobs, NULL); job; job = next) {
		next = job->next;
		job->next = oldest;
		oldest = job;
	}
	for (struct job *job = oldest; job; job = next) {
		next = job->next;
		job->posted = false;
		job->run(job);
	}
}

static void run_timers(void)
{
	uint64_t now = clock_now();

	/* Bounded, so that a crowd of timers does not keep the peers waiting. */
	for (int i = 0; i < BATCH && loop.earliest && loop.earliest->due <= now; i++) {
		struct timer *timer = loop.earliest;

		loop_schedule(timer, NEVER);
		timer->fire(timer);
	}
}

static int milliseconds_to_sleep(void)
{
	if (loop.jobs)
		return 0;
	return loop.earliest ? (int)least((clock_left(loop.earliest->due) + MILLISECOND - 1) / MILLISECOND, INT_MAX)
			     : -1;
}

void loop_turn(void)
{
	turning = true;
	loop.batch_length = sys(epoll_pwait, loop.epoll_fd, batch, BATCH, milliseconds_to_sleep(), NULL, 0);
	(void)atomic_load(&sources_published);
	for (int i = 0; i < loop.batch_length; i++) {
		struct source *source = batch[i].data.ptr;

		if (source)
			source->ready(source, batch[i].events);
	}
	loop.batch_length = 0;
	run_jobs();
	run_timers();
	turning = false;
}

bool loop_is_this_thread(void)
{
	return turning;
}

int loop_open(void)
{
	loop.epoll_fd = HIDDEN(sys(epoll_create1, EPOLL_CLOEXEC));
	loop.doorbell = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));

	int error = loop.epoll_fd < 0 ? loop.epoll_fd : loop.doorbell;

	/* Edge-triggered, so it is never read. */
	if (error >= 0)
		error = loop_watch(loop.doorbell, EPOLLIN | EPOLLET, NULL);
	if (error)
		loop_close();
	return error;
}

void loop_close(void)
{
	while (loop.earliest)
		loop_schedule(loop.earliest, NEVER);
	for (struct job *job = loop.jobs; job; job = job->next)
		job->posted = false;
	hidden_close(&loop.epoll_fd);
	hidden_close(&loop.doorbell);
	loop.jobs = NULL;
}

void loop_forget(void)
{
	loop = (struct service_loop){ .epoll_fd = -1, .doorbell = -1 };
}
