#include "rstream/stream/loop.h"

#include <errno.h>
#include <limits.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"

/* The heap is address space until it is used, and has room for every stream that the table can hold. */
enum { BATCH = 64, MOST_TIMERS = (1 << 20) + (1 << 16) };

static int epoll_fd = -1, doorbell = -1;
static struct job *_Atomic jobs;
static struct timer **heap; /* from index 1 */
static uint32_t timers;
static struct epoll_event batch[BATCH];
static int batch_length;

static int control(int operation, int fd, uint32_t events, struct source *source)
{
	struct epoll_event event = { .events = events, .data.ptr = source };

	return sys(epoll_ctl, epoll_fd, operation, fd, &event);
}

int loop_watch(int fd, uint32_t events, struct source *source)
{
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
	for (int i = 0; i < batch_length; i++)
		if (batch[i].data.ptr == source)
			batch[i].data.ptr = NULL;
}

static void place(struct timer *timer, uint32_t slot)
{
	heap[slot] = timer;
	timer->slot = slot;
}

static void sift(struct timer *timer, uint32_t slot)
{
	for (; slot > 1 && heap[slot / 2]->due > timer->due; slot /= 2)
		place(heap[slot / 2], slot);
	for (uint32_t child; (child = 2 * slot) <= timers; slot = child) {
		child += child < timers && heap[child + 1]->due < heap[child]->due;
		if (heap[child]->due >= timer->due)
			break;
		place(heap[child], slot);
	}
	place(timer, slot);
}

void loop_schedule(struct timer *timer, uint64_t due)
{
	uint32_t slot = timer->slot;

	timer->due = due;
	if (due != NEVER) {
		sift(timer, slot ? slot : ++timers);
	} else if (slot) {
		struct timer *last = heap[timers--];

		timer->slot = 0;
		if (last != timer)
			sift(last, slot);
	}
}

void loop_post(struct job *job)
{
	if (atomic_exchange(&job->posted, true))
		return;

	struct job *first = load_relaxed(&jobs);

	do
		job->next = first;
	while (!atomic_compare_exchange_weak(&jobs, &first, job));
	if (!first)
		sys(write, doorbell, &(uint64_t){ 1 }, sizeof(uint64_t));
}

static void run_jobs(void)
{
	struct job *oldest = NULL, *next;

	for (struct job *job = atomic_exchange(&jobs, NULL); job; job = next) {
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
	for (int i = 0; i < BATCH && timers && heap[1]->due <= now; i++) {
		struct timer *timer = heap[1];

		loop_schedule(timer, NEVER);
		timer->fire(timer);
	}
}

void loop_turn(void)
{
	int timeout = timers ? (int)least((clock_left(heap[1]->due) + MILLISECOND - 1) / MILLISECOND, INT_MAX) : -1;

	batch_length = sys(epoll_pwait, epoll_fd, batch, BATCH, timeout, NULL, 0);
	for (int i = 0; i < batch_length; i++) {
		struct source *source = batch[i].data.ptr;

		if (source)
			source->ready(source, batch[i].events);
	}
	batch_length = 0;
	run_jobs();
	run_timers();
}

int loop_open(void)
{
	heap = pages_get(MOST_TIMERS * sizeof(void *));
	epoll_fd = HIDDEN(sys(epoll_create1, EPOLL_CLOEXEC));
	doorbell = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
	/* Edge-triggered, so it is never read. */
	if (heap && loop_watch(doorbell, EPOLLIN | EPOLLET, NULL) == 0)
		return 0;
	loop_close();
	return -EMFILE;
}

void loop_close(void)
{
	while (heap && timers)
		loop_schedule(heap[1], NEVER);
	for (struct job *job = jobs; job; job = job->next)
		job->posted = false;
	hidden_close(&epoll_fd);
	hidden_close(&doorbell);
	pages_put(heap, MOST_TIMERS * sizeof(void *));
	loop_forget();
}

void loop_forget(void)
{
	epoll_fd = doorbell = -1;
	jobs = NULL;
	heap = NULL;
	timers = batch_length = 0;
}
