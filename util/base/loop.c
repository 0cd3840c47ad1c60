#include "util/base/loop.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { EVENT_BATCH = 64, STREAK_NEEDED = 4 };

/* How long the other descriptors may go unseen while a spinning caller reads the favourite directly. */
#define SURVEY_INTERVAL (25 * MICROSECOND)
/*
 * A spinning caller runs the timers itself, and a timerfd that keeps firing would slow it by a seventh in a virtual
 * machine. The timerfd is then set this much late, in case the caller stops without saying so.
 */
#define SPINNING_SLACK (4 * MILLISECOND)

uint64_t random_identifier(void)
{
	uint64_t value;

	if (getrandom(&value, sizeof(value), GRND_NONBLOCK) != sizeof(value))
		value = (loop_now() ^ (uint64_t)getpid() << 40) * 0x9e3779b97f4a7c15ULL;
	return value ? value : 1;
}

static struct loop_timer *meld(struct loop_timer *a, struct loop_timer *b)
{
	struct loop_timer *root, *other;

	if (!a || !b)
		return a ? a : b;
	root = b->deadline < a->deadline ? b : a;
	other = root == a ? b : a;
	other->previous = root;
	other->sibling = root->child;
	if (root->child)
		root->child->previous = other;
	root->child = other;
	return root;
}

static struct loop_timer *detach_first(struct loop_timer **siblings)
{
	struct loop_timer *first = *siblings;

	if (first) {
		*siblings = first->sibling;
		first->sibling = first->previous = NULL;
	}
	return first;
}

static struct loop_timer *meld_siblings(struct loop_timer *siblings)
{
	struct loop_timer *pairs = NULL, *root = NULL;

	while (siblings) {
		struct loop_timer *first = detach_first(&siblings);
		struct loop_timer *pair = meld(first, detach_first(&siblings));

		pair->sibling = pairs;
		pairs = pair;
	}
	while (pairs)
		root = meld(root, detach_first(&pairs));
	return root;
}

void timer_stop(struct loop *loop, struct loop_timer *timer)
{
	if (!timer->deadline)
		return;
	if (!timer->previous)
		loop->timers = NULL;
	else if (timer->previous->child == timer)
		timer->previous->child = timer->sibling;
	else
		timer->previous->sibling = timer->sibling;
	if (timer->sibling)
		timer->sibling->previous = timer->previous;
	loop->timers = meld(loop->timers, meld_siblings(timer->child));
	*timer = (struct loop_timer){ .expired = timer->expired };
}

/* Setting a timerfd also clears its readiness. */
static void set_clock(struct loop *loop, uint64_t deadline)
{
	struct itimerspec when = { 0 };

	if (deadline != NO_DEADLINE)
		when.it_value = (struct timespec){ deadline / SECOND, deadline % SECOND };
	loop->clock_deadline = deadline;
	/* Not libc's function, which a library that fakes the time would shift. */
	syscall(SYS_timerfd_settime, loop->clock.fd, TFD_TIMER_ABSTIME, &when, NULL);
}

static uint64_t clock_wanted(const struct loop *loop)
{
	if (!loop->timers)
		return NO_DEADLINE;
	return loop->timers->deadline + (loop->spinning ? SPINNING_SLACK : 0);
}

static void advance_clock(struct loop *loop)
{
	if (clock_wanted(loop) < loop->clock_deadline)
		set_clock(loop, clock_wanted(loop));
}

void timer_start(struct loop *loop, struct loop_timer *timer, uint64_t deadline)
{
	if (deadline == NO_DEADLINE || (timer->deadline && timer->deadline <= deadline))
		return;
	timer_stop(loop, timer);
	timer->deadline = larger(deadline, 1);
	loop->timers = meld(loop->timers, timer);
	advance_clock(loop);
}

static void expire_timers(struct loop *loop, uint64_t now)
{
	while (loop->timers && loop->timers->deadline <= now) {
		struct loop_timer *timer = loop->timers;

		timer_stop(loop, timer);
		timer->expired(timer);
	}
}

static void clock_ready(struct fd_watch *watch, uint32_t events)
{
	struct loop *loop = owner_of(watch, struct loop, clock);

	(void)events;
	loop->clock_deadline = 0; /* the clock is set once, after the tasks have started their timers */
	expire_timers(loop, loop_now());
	loop_run_tasks(loop);
	set_clock(loop, clock_wanted(loop));
}

static int change_for(const struct fd_watch *watch, uint32_t events)
{
	if (!events)
		return EPOLL_CTL_DEL;
	return watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
}

int loop_watch(struct loop *loop, struct fd_watch *watch, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.ptr = watch };
	int change = change_for(watch, events);

	if (events == watch->events)
		return 0;
	if (loop->favourite == watch)
		loop->favourite = NULL;
	if (epoll_ctl(loop->epoll_fd, change, watch->fd, &event) && events)
		return -errno;
	watch->events = events;
	return 0;
}

/* A forked child may hold a copy of the descriptor, and closing alone would then leave it in the set. */
void loop_close_watch(struct loop *loop, struct fd_watch *watch)
{
	loop_watch(loop, watch, 0);
	close(watch->fd);
}

int loop_open(struct loop *loop)
{
	int error;

	*loop = (struct loop){ .clock.ready = clock_ready, .clock_deadline = NO_DEADLINE };
	list_init(&loop->tasks);
	loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (loop->epoll_fd < 0)
		return -errno;
	loop->clock.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
	error = loop->clock.fd < 0 ? -errno : loop_watch(loop, &loop->clock, EPOLLIN);
	if (error) {
		if (loop->clock.fd >= 0)
			close(loop->clock.fd);
		close(loop->epoll_fd);
		return error;
	}
	pthread_mutex_init(&loop->lock, NULL);
	return 0;
}

void loop_close(struct loop *loop)
{
	close(loop->clock.fd);
	close(loop->epoll_fd);
	pthread_mutex_destroy(&loop->lock);
}

void loop_run_tasks(struct loop *loop)
{
	while (!list_empty(&loop->tasks)) {
		struct task *task = owner_of(list_pop(&loop->tasks), struct task, link);

		task->run(task);
	}
}

static void dispatch(struct loop *loop, const struct epoll_event *event)
{
	struct fd_watch *watch = event->data.ptr;

	if (loop->favourite && loop->favourite == watch) {
		loop->streak += loop->streak < STREAK_NEEDED;
	} else {
		loop->favourite = watch->guessable && watch->events == EPOLLIN ? watch : NULL;
		loop->streak = 0;
	}
	watch->ready(watch, event->events);
}

static void survey(struct loop *loop)
{
	struct epoll_event events[EVENT_BATCH];
	int count = epoll_wait(loop->epoll_fd, events, EVENT_BATCH, 0);
	bool timers_due = false;

	for (int i = 0; i < count; i++) {
		if (events[i].data.ptr == &loop->clock)
			timers_due = true;
		else
			dispatch(loop, &events[i]);
	}
	/* Last, so that an acknowledgement that has arrived forestalls a retransmission. */
	if (timers_due)
		loop->clock.ready(&loop->clock, EPOLLIN);
}

void loop_survey(struct loop *loop)
{
	loop_run_tasks(loop);
	survey(loop);
	loop_run_tasks(loop);
}

void loop_prepare_sleep(struct loop *loop)
{
	loop_run_tasks(loop);
	loop->last_survey = 0;
	loop->spinning = false;
	advance_clock(loop);
}

void loop_progress(struct loop *loop)
{
	uint64_t now = loop_now();
	bool soon_after = now - loop->last_survey < SURVEY_INTERVAL;
	bool timers_due = loop->timers && loop->timers->deadline <= now;

	loop_run_tasks(loop);
	loop->spinning |= soon_after;
	/* Reading the one busy descriptor directly saves the epoll_wait on each message. */
	if (soon_after && loop->favourite && loop->streak >= STREAK_NEEDED) {
		loop->favourite->ready(loop->favourite, EPOLLIN);
	} else {
		loop->last_survey = now;
		survey(loop);
	}
	if (timers_due)
		expire_timers(loop, now);
	loop_run_tasks(loop);
}
