#include "rstream/socket/epoll/collect.h"

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"

/* A watch that has been quiet for so many waits is armed, and costs nothing until it is rung. */
enum { HOT_WAITS = 16 };

/* A write through the kernel has arrived so many ticks after it began, or was meant for somebody else. */
enum { LONGEST_KERNEL_WRITE = 1 << 21 };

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

int collect_drop_own_events(struct set *set, struct epoll_event *events, int count)
{
	int kept = 0;

	for (int i = 0; i < count; i++)
		if (!event_is_ours(&events[i]))
			events[kept++] = events[i];
		else if (set && events[i].events != EPOLLIN)
			waiter_drain(&set->waiter, events[i].data.u64 & ~SET_TAG_MASK, true);
	return kept;
}

void collect_take_from_kernel(struct wait *wait, int found, bool slept)
{
	struct epoll_event *events = wait->events + wait->count;
	int early = 0;

	guard.touched_kernel = false;
	if (found <= 0)
		return;
	while (early < found && !event_is_ours(&events[early]))
		early++;
	wait->kernel.at = wait->count;
	wait->kernel.early = early < found || slept ? early : 0;
	wait->kernel.count = collect_drop_own_events(wait->set, events, found);
	wait->count += wait->kernel.count;
	if (wait->kernel.count)
		wait->set->kernel_seen = ticks_next();
}

static bool has_kernel_sockets(const struct set *set)
{
	return load_relaxed(&set->members) > load_relaxed(&set->detached);
}

/* A second look in one wait would repeat the level-triggered events of the first. */
long collect_kernel(struct wait *wait, uint64_t now)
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
		collect_take_from_kernel(wait, found, false);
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

	collect_kernel(wait, clock_now());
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

__attribute__((noinline)) void collect_leftovers(struct wait *wait)
{
	report_queue(wait, REPORT);
}

void collect_streams(struct wait *wait, bool cool_all)
{
	struct watch_list found;

	if (unlikely(wait->set->queue.first))
		collect_leftovers(wait);
	/* The queue must run empty now and then, for the kernel to have its turn. */
	if (wait->count == wait->capacity && !cool_all)
		return;
	watch_list_clear(&found);

	uint64_t latest = search(wait, &found, NEVER, cool_all);

	if (found.first)
		report_found(wait, &found, latest);
}

/* The streams are scanned afterwards, as one may have been written to before what the kernel has. */
long collect_both(struct wait *wait, uint64_t now)
{
	int before = wait->count;
	long error = collect_kernel(wait, now);

	if (wait->count > before && has_kernel_sockets(wait->set))
		collect_streams(wait, false);
	return error;
}
