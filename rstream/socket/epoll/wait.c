/* epoll_ctl and epoll_wait: the kernel's events, joined with those of the detached watches. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/collect.h"
#include "rstream/socket/process.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/spin.h"

/* The longest that busy streams keep the kernel's descriptors waiting. */
static const uint64_t LOOK_EVERY = 20 * MICROSECOND;

int engine_epoll_ctl(int fd, int operation, int target, struct epoll_event *event)
{
	struct file *file = table_find(target);
	int saved = errno, result = 1;

	guard.touched_kernel |= !file && !guard.depth;
	if (!file)
		return REAL(epoll_ctl)(fd, operation, target, event);

	guard_enter();
	struct set *set = as_sock(file) ? set_hold(fd) : NULL;
	struct sock *sock = set ? table_lock_sock(target) : NULL;

	if (sock) {
		bool ordered = load_relaxed(&set->ordered);

		result = watch_control(sock, set, operation, target, event);
		guard.touched_kernel |= !stream_is_engaged(&sock->stream);
		stream_unlock(&sock->stream);
		if (!ordered && unlikely(load_relaxed(&set->members) > 1))
			set_begin_order(set, target);
	} else if (as_set(file) && fd != target) {
		nest_control(fd, operation, target, event);
	} else if (operation == EPOLL_CTL_ADD && fd != target) {
		files_pin(target, REASON_EPOLL);
	}
	if (set)
		set_release(set);
	errno = saved;
	guard_leave();
	return result > 0 ? REAL(epoll_ctl)(fd, operation, target, event) : libc_result(result);
}

static void stop_sleeping(void *pointer)
{
	struct set *set = pointer;

	set->sleepers--;
	set_release(set);
}

static long sleep_in_kernel(struct wait *wait)
{
	static _Atomic bool old_kernel;
	struct pollfd entries[2] = { { .fd = wait->fd, .events = POLLIN } };
	long direct[7] = { SYS_epoll_pwait2,	 wait->fd,	   (long)wait->events, wait->capacity,
			   (long)&guard.timeout, (long)wait->mask, _NSIG / 8 };
	long found;

	if (!old_kernel && !load_relaxed(&transport_driven_links)) {
		found = sleep_in_call(direct, wait->deadline, stop_sleeping, wait->set);
		if (found != -ENOSYS && found != -EPERM)
			return found;
		old_kernel = true;
	}
	found = sleep_in_poll(entries, 1, wait->mask, wait->deadline, stop_sleeping, wait->set);
	return found || !entries[0].revents ? found
					    : sys(epoll_pwait, wait->fd, wait->events, wait->capacity, 0, NULL, 0);
}

/* False when there is a reason to stay awake. */
static bool prepare_to_sleep(struct wait *wait)
{
	struct set *set = wait->set;

	wait->restless = false;
	collect_streams(wait, true);
	return waiter_doze(&set->waiter) && !set->incoming && !wait->restless;
}

static long doze(struct wait *wait)
{
	struct set *set = wait->set;

	if (!prepare_to_sleep(wait) || wait->count) {
		set->waiter.asleep = set->sleepers > 0;
		return set->overlapping && !wait->count ? collect_kernel(wait, clock_now()) : 0;
	}
	set->sleepers++;
	unlock(&set->harvest);
	long found = sleep_in_kernel(wait);

	lock(&set->harvest);
	if (--set->sleepers == 0)
		waiter_wake_up(&set->waiter);
	collect_take_from_kernel(wait, found, true);
	wait->owes_look = false;
	set->looked_at = wait->count ? 0 : clock_now();
	progress_run();
	return poll_error_of_sleep(found, wait->mask);
}

bool set_arm(struct set *set)
{
	struct wait nothing = { .set = set };

	watch_list_clear(&nothing.reported);
	return prepare_to_sleep(&nothing);
}

/* Threads that sleep on this set must not depend on this one coming back. */
static void leave_to_sleepers(struct wait *wait)
{
	if (!set_arm(wait->set))
		waiter_ring(&wait->set->waiter);
}

static bool is_look_due(const struct wait *wait, uint64_t now)
{
	return guard.touched_kernel || now - wait->set->looked_at >= LOOK_EVERY;
}

static long spin_for_events(struct wait *wait)
{
	struct spin spin;
	long error = 0;

	if (!spin_begin(&spin))
		return 0;
	if (wait->owes_look)
		error = collect_both(wait, clock_now());
	while (!wait->count && !error &&
	       spin_again(&spin, 1 + wait->hot_seen + (transport_driven_links ? 8 : 0), wait->deadline)) {
		progress_run();
		collect_streams(wait, false);
		if (!wait->count && spin.now > wait->set->looked_at && is_look_due(wait, spin.now))
			error = collect_both(wait, spin.now);
	}
	if (wait->count)
		spin_won();
	return error;
}

static long settle_look(struct wait *wait, uint64_t now)
{
	if (wait->count < wait->capacity)
		return collect_both(wait, now);
	wait->owes_look = false;
	wait->set->kernel_first = true;
	return 0;
}

/* Everything that is ready now. If the array fills, the kernel has its turn once the queue is served. */
static long collect_ready(struct wait *wait)
{
	struct set *set = wait->set;
	uint64_t now = clock_now();
	bool due = !wait->deadline || is_look_due(wait, now) || load_relaxed(&set->overlapping);
	long error = 0;

	if (unlikely(set->kernel_first) && set->queue.first)
		collect_leftovers(wait);
	if (due && set->kernel_first && wait->count < wait->capacity) {
		error = collect_kernel(wait, now);
		due = set->kernel_first = false;
	}
	collect_streams(wait, false);
	if (unlikely(transport_driven_links) && wait->count < wait->capacity && (due || !wait->count)) {
		progress_drive();
		if (!wait->count)
			collect_streams(wait, false);
	}
	wait->owes_look = due;
	return due && (wait->count || !wait->deadline || load_relaxed(&set->overlapping)) ? settle_look(wait, now)
											  : error;
}

/* A watch that moved during the call may have been reported from both places. */
static void merge_repeats(struct wait *wait)
{
	int kept = 0;

	for (int i = 0; i < wait->count; i++) {
		int same = 0;

		while (same < kept && wait->events[same].data.u64 != wait->events[i].data.u64)
			same++;
		if (same == kept)
			wait->events[kept++] = wait->events[i];
		else
			wait->events[same].events |= wait->events[i].events;
	}
	wait->count = kept;
}

static long harvest(struct wait *wait)
{
	struct set *set = wait->set;

	lock(&set->harvest);
	set->waits++;
	watch_list_clear(&wait->reported);
	wait->kernel = (struct kernel_events){ .followed_at = INT_MAX };

	unsigned moves = set->moves;
	bool overlapping = load_relaxed(&set->overlapping);
	bool holds_frames = batch.loaded;

	if (!holds_frames)
		batch_before_wait();

	long error = collect_ready(wait);

	if (holds_frames && wait->count < 2)
		batch_before_wait();
	if (!wait->count && !error && wait->deadline)
		error = spin_for_events(wait);
	while (!wait->count && !error && !guard.interrupted && set->detached && clock_left(wait->deadline)) {
		error = doze(wait);
		collect_streams(wait, false);
	}
	if (wait->owes_look && !error)
		error = settle_look(wait, clock_now());
	watch_list_join(&set->hot, &wait->reported);
	if (wait->kernel.count)
		order_merge(wait->events, wait->count, &wait->kernel);
	if (unlikely(set->moves != moves || overlapping))
		merge_repeats(wait);
	if (set->sleepers)
		leave_to_sleepers(wait);
	unlock(&set->harvest);
	if (wait->count || error)
		return wait->count ?: error;
	return wait->deadline && poll_is_interrupted(wait->mask) ? -EINTR : 0;
}

static int call_kernel(const struct wait *wait, uint64_t left, bool precise)
{
	struct timespec timeout = clock_timespec(left);
	int milliseconds = left == NEVER ? -1 : (int)least((left + MILLISECOND - 1) / MILLISECOND, INT_MAX);

	if (precise)
		return REAL(epoll_pwait2)(wait->fd, wait->events, wait->capacity, left == NEVER ? NULL : &timeout,
					  wait->mask);
	if (wait->mask)
		return REAL(epoll_pwait)(wait->fd, wait->events, wait->capacity, milliseconds, wait->mask);
	return REAL(epoll_wait)(wait->fd, wait->events, wait->capacity, milliseconds);
}

/* No watch is detached, so this is the program's own call. A detaching rings the set, and so ends it. */
static long wait_in_kernel(struct wait *wait, struct set *set, bool precise)
{
	long found = 0;

	set->sleepers++;
	set->waiter.asleep = true;
	if (!set->detached) {
		found = call_kernel(wait, wait->deadline == NEVER ? NEVER : clock_left(wait->deadline), precise);
		found = found < 0 ? -errno : found;
	}
	for (unsigned sleepers = set->sleepers;
	     sleepers && !atomic_compare_exchange_weak(&set->sleepers, &sleepers, sleepers - 1);)
		continue;

	bool any_ours = false;

	for (long i = 0; i < found; i++)
		any_ours |= event_is_ours(&wait->events[i]);
	if (!found && set->detached)
		return -EAGAIN;
	if (likely(!any_ours))
		return found;

	guard_enter();
	lock(&set->harvest);
	found = collect_drop_own_events(set, wait->events, found);
	/* The ring that we took may have been meant for another sleeper too. */
	if (set->sleepers && found) {
		set->waiter.asleep = true;
		waiter_ring(&set->waiter);
	}
	unlock(&set->harvest);
	guard_leave();
	return found ?: -EAGAIN;
}

static long wait_with_streams(struct wait *wait)
{
	long result = -EAGAIN;

	if (unlikely(load_relaxed(&guard_cancellation_used)))
		pthread_testcancel();
	guard_enter();
	wait->set = set_hold(wait->fd);
	if (wait->set) {
		if (unlikely(wait->set->share.cell) && share_is_contested(&wait->set->share))
			set_hand_back_members(wait->set);
		result = harvest(wait);
		batch_after_wait(result);
		batch_note_busy_streams(wait->hot_seen + wait->count);
		if (!result && (!wait->set->detached || (wait->deadline && clock_left(wait->deadline))))
			result = -EAGAIN;
		set_release(wait->set);
	}
	guard_leave();
	return result;
}

static int wait_for_events(struct wait *wait, bool precise)
{
	int saved = errno;
	long result;

	do {
		struct set *set = as_set(table_find(wait->fd));

		if (!set)
			return call_kernel(wait, wait->deadline == NEVER ? NEVER : clock_left(wait->deadline), precise);
		if (unlikely(set->inherited || set->unwaited))
			PROCESS_GUARDED(set_prepare_first_wait(wait->fd));

		struct nest_visit visits[NEST_MOST_INNER];
		bool is_outer = load_relaxed(&set->nest.count);

		if (unlikely(is_outer))
			PROCESS_GUARDED(nest_before_wait(set, visits));
		result = load_relaxed(&set->detached) ? wait_with_streams(wait) : wait_in_kernel(wait, set, precise);
		if (unlikely(load_relaxed(&set->nest.count)))
			PROCESS_GUARDED(result = nest_after_wait(set, is_outer ? visits : NULL, wait->events, result));
		wait->count = 0;
		if (unlikely(load_relaxed(&syn_capture_was_sent)) && result > 0)
			result = syn_filter_epoll(wait->fd, wait->events, result);
	} while (result == -EAGAIN);
	errno = saved;
	return libc_result(result);
}

static bool is_ordinary(int fd, const struct epoll_event *events, int capacity)
{
	return as_set(table_find(fd)) && events && capacity > 0 && (size_t)capacity <= INT_MAX / sizeof *events;
}

int engine_epoll_pwait(int fd, struct epoll_event *events, int capacity, int timeout, const sigset_t *mask)
{
	struct wait wait = { .fd = fd, .events = events, .capacity = capacity, .mask = mask };

	if (!is_ordinary(fd, events, capacity))
		return call_kernel(&wait, timeout < 0 ? NEVER : timeout * MILLISECOND, false);
	wait.deadline = clock_deadline_of_poll(timeout);
	return wait_for_events(&wait, false);
}

int engine_epoll_pwait2(int fd, struct epoll_event *events, int capacity, const struct timespec *timeout,
			const sigset_t *mask)
{
	struct wait wait = { .fd = fd, .events = events, .capacity = capacity, .mask = mask };

	if (!is_ordinary(fd, events, capacity) || !clock_is_valid(timeout))
		return REAL(epoll_pwait2)(fd, events, capacity, timeout, mask);
	wait.deadline = clock_deadline(timeout);
	return wait_for_events(&wait, true);
}
