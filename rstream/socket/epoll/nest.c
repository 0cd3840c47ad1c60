#include "rstream/socket/epoll/nest.h"

#include <errno.h>
#include <string.h>

#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/wait/progress.h"

/* A set that never comes to rest is called ready after so many looks. */
enum { MOST_LOOKS = 64, NEAR_DOORBELLS = 64 };

static bool is_readable(struct pollfd *entries, size_t count)
{
	return sys(ppoll, entries, count, &(struct timespec){ 0 }, NULL, 0) > 0;
}

/* Empties our own descriptors in the set. False if none had anything. */
static bool silence(struct waiter *waiter)
{
	struct pollfd near[NEAR_DOORBELLS];
	size_t size = (1 + waiter->count) * sizeof *near;
	struct pollfd *entries = size > sizeof near ? pages_get(size) : near;

	if (!entries)
		return false;

	size_t count = waiter_descriptors(waiter, entries);
	bool any = is_readable(entries, count);

	for (size_t i = 0; any && i < count; i++)
		if (entries[i].revents)
			waiter_drain(waiter, entries[i].fd, entries[i].revents & POLLHUP);
	if (entries != near)
		pages_put(entries, size);
	/* The doorbell of a peer that has gone stays readable. */
	for (size_t i = 0; count <= waiter->count && i < waiter->count; i++) {
		const struct subscription *subscription = &waiter->subscriptions[i];
		struct peer *peer = subscription->peer;

		lock(&peer->lock);
		if (peer->generation == subscription->generation && (peer->broken || peer->channel.fd < 0))
			any |= !waiter->adopt(waiter, peer->doorbells[subscription->doorbell].fd, false);
		unlock(&peer->lock);
	}
	return any;
}

/* With the harvest's lock. Consumes nothing. If it finds no event, every watch is armed. */
static bool has_event(struct set *set, int fd, bool ask_kernel)
{
	for (int looks = 0; looks < MOST_LOOKS; looks++) {
		unsigned moves = set->moves;

		/* What an earlier look has found may have been read since. */
		for (struct watch *watch = set->queue.first; watch; watch = watch->next_hot)
			watch->unsure = true;
		watch_list_join(&set->hot, &set->queue);
		watch_list_clear(&set->queue);

		bool at_rest = set_arm(set);

		if (set->queue.first)
			return true;
		if (at_rest && !ask_kernel)
			return false;
		if (is_readable(&(struct pollfd){ fd, POLLIN, 0 }, 1)) {
			if (!silence(&set->waiter))
				return true;
		} else if (at_rest) {
			return false;
		} else {
			set->drained_at = moves;
		}
	}
	return true;
}

static bool look(struct set *set, int fd, bool entering)
{
	lock(&set->harvest);
	bool ready = has_event(set, fd, !entering);

	/* The look may have taken a ring that was meant for others too. */
	if (set->queue.first && set->sleepers)
		waiter_ring(&set->waiter);
	set->sleepers += entering;
	unlock(&set->harvest);
	return ready;
}

struct nest_visit nest_enter(int fd)
{
	struct set *set = set_hold(fd);
	struct nest_visit visit = { 0 };

	if (!set)
		return visit;
	/* An outer waiter drives no fabric, and would be slow on one. */
	if (!set_is_private(set) || set->made_elsewhere || set->nest.count ||
	    (set->detached && transport_driven_links)) {
		if (!set->exposed)
			set_expose(fd);
	} else {
		visit = (struct nest_visit){ set, look(set, fd, true) };
	}
	set_release(set);
	return visit;
}

/* A set comes from a pool, so this is safe after its end. */
void nest_leave(struct nest_visit visit)
{
	for (unsigned sleepers = visit.set ? visit.set->sleepers : 0;
	     sleepers && !atomic_compare_exchange_weak(&visit.set->sleepers, &sleepers, sleepers - 1);)
		continue;
}

bool nest_confirm(int fd)
{
	struct set *set = set_hold(fd);

	if (!set)
		return true;

	bool ready = look(set, fd, false);

	set_release(set);
	return ready;
}

static bool add_inner(struct set *outer, struct set *inner, int fd)
{
	if (!atomic_compare_exchange_strong(&inner->nest.outer, &(struct set *){ NULL }, outer))
		return false;
	for (unsigned place = 0; place < NEST_MOST_INNER; place++) {
		int seen = outer->nest.inner[place];

		if (seen == fd + 1 || (set_inner_at(outer, place) < 0 &&
				       atomic_compare_exchange_strong(&outer->nest.inner[place], &seen, fd + 1))) {
			outer->nest.count++;
			return true;
		}
	}
	return false;
}

static void make_ready(struct set *set)
{
	set->waiter.asleep = true;
	waiter_ring(&set->waiter);
}

/* A false event can be taken back only if it used up no edge and no shot, and if we see every wait for it. */
static bool serve_control(struct set *outer, struct set *inner, int operation, int fd, const struct epoll_event *event)
{
	if (operation == EPOLL_CTL_DEL)
		return inner->file.descriptors == 1 &&
		       (atomic_compare_exchange_strong(&inner->nest.outer, &outer, NULL) || !inner->nest.outer);
	if (operation != EPOLL_CTL_ADD || !event || event->events & (EPOLLET | EPOLLONESHOT) || inner->nest.count ||
	    !add_inner(outer, inner, fd))
		return false;
	inner->nest.data = event->data.u64;
	/* For a thread that is about to wait, and has not seen the new member. */
	make_ready(inner);
	return !outer->exposed && !outer->share.cell && !outer->nest.outer && !outer->sleepers;
}

void nest_control(int fd, int operation, int target, const struct epoll_event *event)
{
	struct set *outer = set_hold(fd), *inner = set_hold(target);

	if (!outer || !inner || !serve_control(outer, inner, operation, target, event))
		set_expose(target);
	if (outer)
		set_release(outer);
	if (inner)
		set_release(inner);
}

void nest_before_wait(struct set *outer, struct nest_visit visits[NEST_MOST_INNER])
{
	for (unsigned place = 0; place < NEST_MOST_INNER; place++) {
		visits[place] = nest_enter(set_inner_at(outer, place));
		if (visits[place].ready)
			make_ready(visits[place].set);
	}
	guard.touched_kernel = true;
}

long nest_after_wait(struct set *outer, const struct nest_visit *visits, struct epoll_event *events, long count)
{
	for (unsigned place = 0; place < NEST_MOST_INNER; place++) {
		int fd = set_inner_at(outer, place);
		struct set *inner = as_set(table_peek(fd));
		long at = 0;

		if (visits)
			nest_leave(visits[place]);
		if (!inner || inner->waiter.fd < 0)
			continue;
		while (at < count && (events[at].data.u64 != inner->nest.data || events[at].events & ~READABLE))
			at++;
		/* If the set is not ready at all, the event is that of another member with the same data. */
		if (at >= count || !is_readable(&(struct pollfd){ fd, POLLIN, 0 }, 1) || nest_confirm(fd))
			continue;
		memmove(&events[at], &events[at + 1], (count - at - 1) * sizeof *events);
		count = count - 1 ?: -EAGAIN;
	}
	return count;
}
