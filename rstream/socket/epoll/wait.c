/* epoll_ctl and epoll_wait: the kernel's events, joined with those of the detached watches. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/process.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/spin.h"

/* A watch that has been quiet for so many waits is armed, and costs nothing until it is rung. */
enum { HOT_WAITS = 16 };

/* A write through the kernel has arrived so many ticks after it began, or was meant for somebody else. */
enum { LONGEST_KERNEL_WRITE = 1 << 21 };

/* The longest that busy streams keep the kernel's descriptors waiting. */
static const uint64_t LOOK_EVERY = 20 * MICROSECOND;

struct wait {
	struct set *set;
	int fd;
	struct epoll_event *events;
	int capacity, count;
	uint64_t deadline;
	const sigset_t *mask;
	unsigned hot_seen;
	bool owes_look; /* at the kernel's events, unless a sleep brings them */
	bool restless; /* a watch that could not be armed is ready */
	struct watch_list reported; /* kept from the hot ones until the end, so that none is reported twice */
	struct kernel_events kernel;
};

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

static void on_rung(void *owner, void *set)
{
	struct stream *stream = owner;

	lock(&stream->lock);
	if (stream_is_engaged(stream))
		for (struct watch *watch = sock_of(stream)->watches; watch; watch = watch->next)
			if (watch->set == set && watch->detached && !watch->hot)
				watch_heat(watch);
	unlock(&stream->lock);
}

static ALWAYS_INLINE void gather(struct set *set)
{
	if (waiter_has_mail(&set->waiter))
		waiter_collect(&set->waiter, on_rung, set);
	if (!load_relaxed(&set->incoming))
		return;

	struct watch *oldest = NULL;

	for (struct watch *watch = atomic_exchange(&set->incoming, NULL), *next; watch; watch = next) {
		next = watch->next_hot;
		watch->next_hot = oldest;
		oldest = watch;
	}
	for (struct watch *watch = oldest, *next; watch; watch = next) {
		next = watch->next_hot;
		watch->unsure = true;
		watch->last_active = set->waits;
		watch_list_append(&set->hot, watch);
	}
}

static bool has_edge(const struct watch *watch, unsigned ready)
{
	const struct stream *stream = &watch->sock->stream;

	/* The stream counts an edge at each step of an upgrade, too, and that makes no room. */
	bool eventful = watch->edges != stream->waiting.edges && (ready & ~WRITABLE || stream_is_shut(stream, TX));

	return watch->fresh || eventful ||
	       (ready & READABLE && stream->session.link && stream->session.link->received != watch->received) ||
	       (ready & WRITABLE && watch->room_edges != stream->waiting.room_edges);
}

/* What the watch would report now. */
static ALWAYS_INLINE unsigned evaluate(struct watch *watch)
{
	if (!watch->detached || watch->spent)
		return 0;
	if (unlikely(watch->overlaps))
		watch_review_overlap(watch);

	unsigned ready = ready_events(&watch->sock->stream, watch->event.events & 0xffff, &watch->snapshot);

	if (!watch->detached)
		return 0;
	watches_note_look(watch->sock, watch->event.events, ready);
	watch->unsure = watch->overlaps;
	return !(watch->event.events & EPOLLET) || has_edge(watch, ready) ? ready : 0;
}

static void forget_edges(struct watch *watch, unsigned ready)
{
	const struct stream *stream = &watch->sock->stream;

	watch->fresh = false;
	watch->times = (struct watch_times){ 0 };
	watch->edges = stream->waiting.edges;
	watch->received = stream->session.link ? stream->session.link->received : 0;
	if (ready & WRITABLE)
		watch->room_edges = stream->waiting.room_edges;
}

static ALWAYS_INLINE void report(struct wait *wait, struct watch *watch, unsigned ready)
{
	forget_edges(watch, ready);
	wait->events[wait->count++] = (struct epoll_event){ ready, watch->event.data };
	watch->last_active = wait->set->waits;
	watch->spent = watch->event.events & EPOLLONESHOT;
	watch->unsure = !(watch->event.events & EPOLLET) || watch->overlaps;
	/* If it stays ready, its next turn is behind those that are ready now. */
	if (watch->unsure)
		watch->times.touched = ++ticks.last;
}

/* False when something happened meanwhile. */
static bool arm(struct watch *watch)
{
	ready_arm(&watch->sock->stream, watch->event.events, &watch->set->waiter);
	return !watch->detached || !snapshot_changed(&watch->snapshot);
}

enum watch_outcome { STAYS, FOUND, REPORTED, LEAVES };

static enum watch_outcome rest(struct wait *wait, struct watch *watch, bool cooling)
{
	if (watch->detached && !watch->spent) {
		forget_edges(watch, 0);
		if (watch->overlaps || !cooling || !arm(watch)) {
			wait->restless |= cooling;
			return STAYS;
		}
	}
	watch->hot = false;
	if (watch->dead)
		watch_free(watch);
	return LEAVES;
}

/* What to do with a watch that is ready. */
enum visit_purpose { FIND, REPORT, REPORT_AS_FOUND };

static ALWAYS_INLINE enum watch_outcome visit(struct wait *wait, struct watch *watch, enum visit_purpose purpose,
					      bool cooling)
{
	struct stream *stream = &watch->sock->stream;
	enum watch_outcome verdict = purpose == FIND ? FOUND : REPORTED;
	bool biased = lock_enter_biased(&stream->lock);

	if (!biased)
		lock(&stream->lock);

	bool as_found = purpose == REPORT_AS_FOUND && watch->detached && !snapshot_changed(&watch->snapshot);
	unsigned ready = as_found ? watch->ready : evaluate(watch);

	if (!ready) {
		verdict = rest(wait, watch, cooling);
	} else if (purpose == FIND) {
		watch->ready = ready;
		order_date(watch, ready);
	} else {
		report(wait, watch, ready);
	}
	biased ? lock_leave_biased() : unlock(&stream->lock);
	return verdict;
}

/* One pass over the hot watches, for those that were ready by a time. Returns the latest time among them. */
static ALWAYS_INLINE uint64_t search(struct wait *wait, struct watch_list *found, uint64_t limit, bool cool_all)
{
	struct set *set = wait->set;
	uint64_t latest = 0;

	gather(set);
	wait->hot_seen = 0;
	for (struct watch **at = &set->hot.first; *at; wait->hot_seen++) {
		struct watch *watch = *at, *next = watch->next_hot;
		bool cooling = cool_all || set->waits - watch->last_active > HOT_WAITS;
		enum watch_outcome verdict = STAYS;

		if (cooling || watch->unsure || snapshot_changed(&watch->snapshot))
			verdict = load_relaxed(&set->ordered) || wait->count == wait->capacity
					  ? visit(wait, watch, FIND, cooling)
					  : visit(wait, watch, REPORT, cooling);
		if (verdict == FOUND && watch->ready_at > limit) {
			watch->unsure = true;
			verdict = STAYS;
		}
		if (verdict == STAYS) {
			at = &watch->next_hot;
			continue;
		}
		watch_list_remove(&set->hot, at, next);
		if (verdict == FOUND)
			latest = most(latest, watch->ready_at);
		if (verdict != LEAVES)
			watch_list_append(verdict == FOUND ? found : &wait->reported, watch);
	}
	return latest;
}

static bool is_ours(const struct epoll_event *event)
{
	return (event->data.u64 & SET_TAG_MASK) == SET_TAG;
}

/* Removes our own descriptors' events, and returns how many are left. With the harvest's lock, or no set. */
static int drop_own_events(struct set *set, struct epoll_event *events, int count)
{
	int kept = 0;

	for (int i = 0; i < count; i++)
		if (!is_ours(&events[i]))
			events[kept++] = events[i];
		else if (set && events[i].events != EPOLLIN)
			waiter_drain(&set->waiter, events[i].data.u64 & ~SET_TAG_MASK, true);
	return kept;
}

/* Keeps the events that the kernel has put at the array's end. After a sleep, what woke us came first. */
static void take_from_kernel(struct wait *wait, int found, bool slept)
{
	struct epoll_event *events = wait->events + wait->count;
	int early = 0;

	guard.touched_kernel = false;
	if (found <= 0)
		return;
	while (early < found && !is_ours(&events[early]))
		early++;
	wait->kernel.at = wait->count;
	wait->kernel.early = early < found || slept ? early : 0;
	wait->kernel.count = drop_own_events(wait->set, events, found);
	wait->count += wait->kernel.count;
	if (wait->kernel.count)
		wait->set->kernel_seen = ticks_next();
}

static bool has_kernel_sockets(const struct set *set)
{
	return load_relaxed(&set->members) > load_relaxed(&set->detached);
}

/* A second look in one wait would repeat the level-triggered events of the first. */
static long look_at_kernel(struct wait *wait, uint64_t now)
{
	struct set *set = wait->set;
	int room = wait->capacity - wait->count;
	unsigned moves = set->moves;
	long found;

	wait->owes_look = false;
	if (wait->kernel.count)
		return 0;
	if (has_kernel_sockets(set))
		set->kernel_seen = most(set->kernel_seen, ticks_next() - LONGEST_KERNEL_WRITE);
	do {
		found = sys(epoll_pwait, wait->fd, wait->events + wait->count, room, 0, NULL, 0);
		take_from_kernel(wait, found, false);
	} while (found == room && !wait->kernel.count);
	if (found < room)
		set->drained_at = moves;
	set->looked_at = wait->kernel.count ? 0 : now;
	return found < 0 ? found : 0;
}

/* The watch's peer had written through the kernel just before, perhaps to one of this set's sockets. */
static void let_kernel_go_first(struct wait *wait)
{
	struct set *set = wait->set;

	if (!has_kernel_sockets(set) || wait->kernel.followed_at <= wait->count)
		return;

	uint64_t now = ticks_next();

	look_at_kernel(wait, clock_now());
	wait->kernel.followed_at = wait->count;
	set->kernel_seen = now;
}

static ALWAYS_INLINE void report_queue(struct wait *wait, enum visit_purpose purpose)
{
	struct set *set = wait->set;

	wait->restless = true;
	ticks_next();
	while (set->queue.first && wait->count < wait->capacity) {
		struct watch *watch = set->queue.first, *next = watch->next_hot;

		if (unlikely(watch->kernel_write > set->kernel_seen))
			let_kernel_go_first(wait);
		if (wait->count == wait->capacity)
			break;

		enum watch_outcome verdict = visit(wait, watch, purpose, false);

		watch_list_remove(&set->queue, &set->queue.first, next);
		if (verdict != LEAVES)
			watch_list_append(verdict == REPORTED ? &wait->reported : &set->hot, watch);
	}
}

static __attribute__((noinline)) void report_found(struct wait *wait, struct watch_list *found, uint64_t latest)
{
	/* A watch that the first pass went by may have been written to before one that it found. */
	search(wait, found, latest, false);
	order_sort(found);
	watch_list_join(&wait->set->queue, found);
	report_queue(wait, REPORT_AS_FOUND);
}

static __attribute__((noinline)) void report_leftovers(struct wait *wait)
{
	report_queue(wait, REPORT);
}

static void scan(struct wait *wait, bool cool_all)
{
	struct watch_list found;

	if (unlikely(wait->set->queue.first))
		report_leftovers(wait);
	/* The queue must run empty now and then, for the kernel to have its turn. */
	if (wait->count == wait->capacity && !cool_all)
		return;
	watch_list_clear(&found);

	uint64_t latest = search(wait, &found, NEVER, cool_all);

	if (found.first)
		report_found(wait, &found, latest);
}

/* The streams are scanned afterwards, as one may have been written to before what the kernel has. */
static long look_and_scan(struct wait *wait, uint64_t now)
{
	int before = wait->count;
	long error = look_at_kernel(wait, now);

	if (wait->count > before && has_kernel_sockets(wait->set))
		scan(wait, false);
	return error;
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
	scan(wait, true);
	return waiter_doze(&set->waiter) && !set->incoming && !wait->restless;
}

static long doze(struct wait *wait)
{
	struct set *set = wait->set;

	if (!prepare_to_sleep(wait) || wait->count) {
		set->waiter.asleep = set->sleepers > 0;
		return set->overlapping && !wait->count ? look_at_kernel(wait, clock_now()) : 0;
	}
	set->sleepers++;
	unlock(&set->harvest);
	long found = sleep_in_kernel(wait);

	lock(&set->harvest);
	if (--set->sleepers == 0)
		waiter_wake_up(&set->waiter);
	take_from_kernel(wait, found, true);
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
		error = look_and_scan(wait, clock_now());
	while (!wait->count && !error &&
	       spin_again(&spin, 1 + wait->hot_seen + (transport_driven_links ? 8 : 0), wait->deadline)) {
		progress_run();
		scan(wait, false);
		if (!wait->count && spin.now > wait->set->looked_at && is_look_due(wait, spin.now))
			error = look_and_scan(wait, spin.now);
	}
	if (wait->count)
		spin_won();
	return error;
}

static long settle_look(struct wait *wait, uint64_t now)
{
	if (wait->count < wait->capacity)
		return look_and_scan(wait, now);
	wait->owes_look = false;
	wait->set->kernel_first = true;
	return 0;
}

/* Everything that is ready now. If the array fills, the kernel has its turn once the queue is served. */
static long collect(struct wait *wait)
{
	struct set *set = wait->set;
	uint64_t now = clock_now();
	bool due = !wait->deadline || is_look_due(wait, now) || load_relaxed(&set->overlapping);
	long error = 0;

	if (unlikely(set->kernel_first) && set->queue.first)
		report_leftovers(wait);
	if (due && set->kernel_first && wait->count < wait->capacity) {
		error = look_at_kernel(wait, now);
		due = set->kernel_first = false;
	}
	scan(wait, false);
	if (unlikely(transport_driven_links) && wait->count < wait->capacity && (due || !wait->count)) {
		progress_drive();
		if (!wait->count)
			scan(wait, false);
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

	long error = collect(wait);

	if (holds_frames && wait->count < 2)
		batch_before_wait();
	if (!wait->count && !error && wait->deadline)
		error = spin_for_events(wait);
	while (!wait->count && !error && !guard.interrupted && set->detached && clock_left(wait->deadline)) {
		error = doze(wait);
		scan(wait, false);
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
		any_ours |= is_ours(&wait->events[i]);
	if (!found && set->detached)
		return -EAGAIN;
	if (likely(!any_ours))
		return found;

	guard_enter();
	lock(&set->harvest);
	found = drop_own_events(set, wait->events, found);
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
