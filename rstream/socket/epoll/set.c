#include "rstream/socket/epoll/set.h"

#include <string.h>

#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/socket/epoll/loan.h"
#include "rstream/stream/claim.h"

static struct pool sets = POOL_OF(struct set);

static int adopt(struct waiter *waiter, int fd, bool wanted)
{
	struct set *set = container_of(waiter, struct set, waiter);
	struct epoll_event event = { .events = EPOLLIN | EPOLLET, .data.u64 = SET_TAG | fd };

	lock(&set->descriptor_lock);
	int result = sys(epoll_ctl, set->fd, wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, fd, &event);

	unlock(&set->descriptor_lock);
	return result;
}

static void init_locks(struct set *set)
{
	set->harvest.rank = RANK_HARVEST;
	set->descriptor_lock.rank = RANK_SET_DESCRIPTOR;
}

static void clear_lists(struct set *set)
{
	watch_list_clear(&set->hot);
	watch_list_clear(&set->queue);
}

struct set *set_create(int fd)
{
	struct set *set = pool_get(&sets);

	if (!set)
		return NULL;
	/* Only once, since a thread with a stale pointer may be reading these. */
	if (set->file.kind != KIND_SET) {
		set->file.kind = KIND_SET;
		init_locks(set);
	}
	memset(&set->fd, 0, sizeof *set - offsetof(struct set, fd));
	waiter_init(&set->waiter, adopt);
	set->fd = fd;
	clear_lists(set);
	set->kernel_seen = ticks_next();
	set->references = 1;
	return set;
}

void set_release(struct set *set)
{
	if (--set->references)
		return;
	waiter_close(&set->waiter);
	share_drop(&set->share);
	pool_put(&sets, set);
}

static struct set *take_reference(int fd)
{
	for (struct set *set; (set = as_set(table_peek(fd)));) {
		unsigned references = load_relaxed(&set->references);

		if (!references || !atomic_compare_exchange_weak(&set->references, &references, references + 1))
			continue;
		if (table_peek(fd) == &set->file)
			return set;
		set_release(set);
	}
	return NULL;
}

static void begin_leaving(struct stream *stream, struct set *set)
{
	if (!claim_briefly(stream))
		set->inherited = true;
	if (share_lost_owner(&stream->share))
		watches_restore(sock_of(stream), set);
	if (stream_is_engaged(stream))
		stream_hand_back(stream, REASON_EPOLL, URGENCY_FORCED);
}

void set_hand_back_members(struct set *set)
{
	for_each_locked_stream(stream)
		if (watches_include(sock_of(stream), set))
			begin_leaving(stream, set);
	for_each_locked_stream(stream)
		if (watches_include(sock_of(stream), set))
			stream_await_release(stream, NEVER);
}

struct set *set_hold(int fd)
{
	struct set *set = take_reference(fd);

	/* Waiting on a socket is using it, and those that are engaged here were never taken out of this set. */
	if (set && unlikely(load_relaxed(&set->inherited)) && atomic_exchange(&set->inherited, false)) {
		/* An owner that is stopped puts its watches back when it goes on. If it dies, the next call does. */
		if (share_claim_briefly(&set->share) == SHARE_STILL_OWNED)
			set->inherited = true;
		set_hand_back_members(set);
	}
	return set;
}

void set_prepare_first_wait(int fd)
{
	struct set *set = set_hold(fd);

	if (!set)
		return;

	const struct share_cell *cell = set->share.cell;

	/* A relative has changed the set since the fork, and may have added any socket that we share. */
	if (atomic_exchange(&set->unwaited, false) && cell && cell->version != set->version)
		for_each_locked_stream(stream)
			if (stream->share.cell)
				stream_pin(stream, REASON_EPOLL);
	set_release(set);
}

static void begin_order(const struct set *set, int fd)
{
	with_locked_stream(stream, fd)
		for (struct watch *watch = sock_of(stream)->watches; watch; watch = watch->next)
			if (watch->set == set && watch->detached)
				order_note_news(watch);
}

void set_begin_order(struct set *set, int fd)
{
	set->ordered = true;
	begin_order(set, set->lone_fd);
	begin_order(set, fd);
}

bool set_is_private(struct set *set)
{
	const struct share_cell *cell = set->share.cell;

	loan_review(set);
	return !set->exposed && (!cell || (!share_is_contested(&set->share) && cell->version == set->version));
}

void set_expose(int fd)
{
	struct set *set = set_hold(fd);

	if (!set)
		return;
	if (set->share.cell)
		set->share.cell->pin = REASON_EPOLL; /* also in place of a loan */
	if (!atomic_exchange(&set->exposed, true) || set->detached)
		set_hand_back_members(set);
	for (unsigned place = 0; place < NEST_MOST_INNER; place++) {
		struct set *inner = as_set(table_peek(set_inner_at(set, place)));

		if (inner && !inner->exposed)
			set_expose(set->nest.inner[place] - 1);
	}
	/* Our descriptors would make the set look ready, and show their tag to a stranger. */
	lock(&set->harvest);
	if (!set->detached)
		waiter_close(&set->waiter);
	unlock(&set->harvest);
	set_release(set);
}

/* With the set closed, nobody harvests the dead watches that wait for that. */
static void free_dead_watches(struct set *set)
{
	lock(&set->harvest);
	watch_list_join(&set->hot, &set->queue);
	*set->hot.end = atomic_exchange(&set->incoming, NULL);
	for (struct watch *watch = set->hot.first, *next; watch; watch = next) {
		struct stream *stream = &watch->sock->stream;

		next = watch->next_hot;
		lock(&stream->lock);
		watch->hot = false;
		if (watch->dead)
			watch_free(watch);
		unlock(&stream->lock);
	}
	clear_lists(set);
	unlock(&set->harvest);
}

/* Whether its last descriptor here is closing while relatives, who see only the kernel's set, may have theirs. */
static bool is_left_to_relatives(struct set *set)
{
	lock(&table_lock);
	bool left = set->file.descriptors == 1 && set->share.cell && set->detached;

	unlock(&table_lock);
	return left;
}

void set_remove(int fd)
{
	struct set *set = take_reference(fd);

	if (!set)
		return;
	/*
	 * A thread that waits on a closed set goes on waiting in the kernel, which must then have every member.
	 * So does an outer set, for as long as any descriptor is open.
	 */
	if ((set->sleepers && set->detached) || (set->nest.outer && set->file.descriptors > 1))
		set_expose(fd);
	if (is_left_to_relatives(set)) {
		set->exposed = true;
		set_hand_back_members(set);
	}
	lock(&set->descriptor_lock);
	lock(&table_lock);
	bool present = table[fd] == &set->file, last = present && --set->file.descriptors == 0;

	if (present) {
		table[fd] = NULL;
		if (set->fd == fd)
			set->fd = last ? -1 : table_other_descriptor(&set->file, fd);
	}
	unlock(&table_lock);
	unlock(&set->descriptor_lock);
	if (last) {
		loan_repay(set, fd);
		set->closed = true;
		free_dead_watches(set);
		lock(&set->harvest);
		waiter_close(&set->waiter);
		unlock(&set->harvest);
		share_leave(&set->share);
		set_release(set);
	}
	set_release(set);
}

void set_forget(struct set *set)
{
	set->harvest = set->descriptor_lock = (struct lock){ 0 };
	init_locks(set);
	waiter_init(&set->waiter, adopt);
	set->detached = set->overlapping = set->sleepers = 0;
	set->inherited = set->unwaited = set->made_elsewhere = true;
	set->share.user = false;
	set->incoming = NULL;
	clear_lists(set);
}

void set_forget_pool(void)
{
	sets = (struct pool)POOL_OF(struct set);
}
