#include "rstream/wait/waiter.h"

#include <sys/eventfd.h>

#include "rstream/base/anchor.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/peer/foreign.h"

/* The kernel charges a socket's buffer less than this for one byte. */
enum { RING_COST = 4096, MOST_RINGS = 48 };
/* With more peers than this, telling each that we are awake would cost more than their needless rings. */
enum { FEW_PEERS = 16 };

static struct waiters {
	struct lock lock;
	LIST_HEAD(, waiter) open;
} waiters = { .lock = LOCK_OF(RANK_WAITER_LIST) };

void waiter_init(struct waiter *waiter, int (*adopt)(struct waiter *, int, bool))
{
	*waiter = (struct waiter){ .lock = LOCK_OF(RANK_WAITER), .fd = -1, .adopt = adopt };
}

static int adopt(struct waiter *waiter, int fd)
{
	if (fd < 0)
		return fd;
	return waiter->adopt ? waiter->adopt(waiter, fd, true) : 0;
}

bool waiter_open(struct waiter *waiter)
{
	if (likely(load_relaxed(&waiter->fd) >= 0))
		return true;
	lock(&waiters.lock);
	lock(&waiter->lock);
	if (waiter->fd < 0) {
		int fd = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));

		if (adopt(waiter, fd) < 0) {
			hidden_close(&fd);
		} else {
			waiter->fd = fd;
			LIST_INSERT_HEAD(&waiters.open, waiter, entry);
		}
	}

	bool open = waiter->fd >= 0;

	unlock(&waiter->lock);
	unlock(&waiters.lock);
	return open;
}

static void close_eventfd(struct waiter *waiter)
{
	lock(&waiter->lock);
	if (waiter->fd >= 0) {
		hidden_close(&(int){ atomic_exchange(&waiter->fd, -1) });
		LIST_REMOVE(waiter, entry);
	}
	unlock(&waiter->lock);
}

void waiter_ring(struct waiter *waiter)
{
	if (!waiter->asleep || !atomic_exchange(&waiter->asleep, false))
		return;
	lock(&waiter->lock);
	if (waiter->fd >= 0)
		sys(write, waiter->fd, &(uint64_t){ 1 }, sizeof(uint64_t));
	unlock(&waiter->lock);
}

/* Locks the subscription's channel, unless that is gone. */
static bool lock_subscription(const struct subscription *subscription)
{
	lock(&subscription->peer->lock);
	if (subscription->peer->generation == subscription->generation)
		return true;
	unlock(&subscription->peer->lock);
	return false;
}

static bool make_doorbell(struct peer *peer, struct doorbell *doorbell)
{
	int pair[2] = { -1, -1 };

	lock(&hidden_lock);
	sys(socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair);
	doorbell->fd = hidden_adopt(pair[0]);
	doorbell->unsent = hidden_adopt(pair[1]);
	unlock(&hidden_lock);
	if (doorbell->fd < 0 || doorbell->unsent < 0) {
		hidden_close(&doorbell->fd);
		hidden_close(&doorbell->unsent);
		return false;
	}
	foreign_refuse_descriptors(doorbell->fd);
	doorbell->rings = 1;
	doorbell->capacity = least(anchor_option(doorbell->unsent, SOL_SOCKET, SO_SNDBUF, 0) / RING_COST, MOST_RINGS);
	peer_flush(peer);
	return true;
}

static int take_doorbell(struct peer *peer)
{
	int number = 0;

	lock(&peer->lock);
	while (number < PEER_DOORBELLS && peer->doorbells[number].taken)
		number++;
	if (number < PEER_DOORBELLS &&
	    (peer->doorbells[number].fd >= 0 || make_doorbell(peer, &peer->doorbells[number])))
		peer->doorbells[number].taken = true;
	else
		number = -1;
	unlock(&peer->lock);
	return number;
}

static void give_doorbell_back(struct waiter *waiter, const struct subscription *subscription)
{
	if (!lock_subscription(subscription))
		return;
	if (waiter->adopt)
		waiter->adopt(waiter, subscription->peer->doorbells[subscription->doorbell].fd, false);
	subscription->peer->doorbells[subscription->doorbell].taken = false;
	unlock(&subscription->peer->lock);
}

static void prune(struct waiter *waiter)
{
	for (size_t i = waiter->count; i--;)
		if (load_relaxed(&waiter->subscriptions[i].peer->generation) != waiter->subscriptions[i].generation)
			waiter->subscriptions[i] = waiter->subscriptions[--waiter->count];
}

int waiter_doorbell(struct waiter *waiter, struct peer *peer)
{
	for (size_t i = 0; i < waiter->count; i++)
		if (waiter->subscriptions[i].peer == peer && waiter->subscriptions[i].generation == peer->generation)
			return waiter->subscriptions[i].doorbell;
	prune(waiter);
	if (!pages_reserve(&waiter->subscriptions, &waiter->size, (waiter->count + 1) * sizeof(struct subscription)))
		return -1;

	int number = take_doorbell(peer);

	if (number < 0)
		return -1;

	struct subscription subscription = { peer, &peer->mailbox->entries[number][peer->side], peer->generation,
					     number };

	if (adopt(waiter, peer->doorbells[number].fd) < 0) {
		give_doorbell_back(waiter, &subscription);
		return -1;
	}
	waiter->subscriptions[waiter->count++] = subscription;
	return number;
}

bool waiter_has_mail(const struct waiter *waiter)
{
	for (size_t i = 0; i < waiter->count; i++)
		if (waiter->subscriptions[i].entry->groups)
			return true;
	return false;
}

static void collect_word(const struct subscription *subscription, unsigned word, void (*rung)(void *, void *),
			 void *context)
{
	struct peer *peer = subscription->peer;
	void *streams[64];
	size_t found = 0;

	if (!subscription->entry->slots[word] || !lock_subscription(subscription))
		return;
	for (uint64_t marks = atomic_exchange(&subscription->entry->slots[word], 0); marks; marks &= marks - 1) {
		unsigned slot = word * 64 + __builtin_ctzll(marks);

		if (slot < peer->slots_used && peer->slots[slot].owner)
			streams[found++] = peer->slots[slot].owner;
	}
	unlock(&peer->lock);
	for (size_t i = 0; rung && i < found; i++)
		rung(streams[i], context);
}

void waiter_collect(struct waiter *waiter, void (*rung)(void *owner, void *context), void *context)
{
	bool stale = false;

	for (size_t i = 0; i < waiter->count; i++) {
		const struct subscription *subscription = &waiter->subscriptions[i];

		if (!subscription->entry->groups)
			continue;
		if (!lock_subscription(subscription)) {
			stale = true;
			continue;
		}

		uint64_t groups = atomic_exchange(&subscription->entry->groups, 0);

		unlock(&subscription->peer->lock);
		for (; groups; groups &= groups - 1)
			for (unsigned word = 0; word < MAILBOX_GROUP; word++)
				collect_word(subscription, __builtin_ctzll(groups) * MAILBOX_GROUP + word, rung,
					     context);
	}
	if (stale)
		prune(waiter);
}

/* With the peer's lock. One ring may still be on its way. */
static void empty_doorbell(struct peer *peer, struct doorbell *doorbell, bool hung_up)
{
	char bytes[256];

	doorbell->rings = 1;
	if (hung_up || sys(read, doorbell->fd, bytes, sizeof bytes) == 0)
		peer_break(peer);
}

void waiter_wake_up(struct waiter *waiter)
{
	waiter->asleep = false;
	for (size_t i = 0; waiter->count <= FEW_PEERS && i < waiter->count; i++) {
		const struct subscription *subscription = &waiter->subscriptions[i];

		if (subscription->entry->asleep && lock_subscription(subscription)) {
			struct doorbell *doorbell = &subscription->peer->doorbells[subscription->doorbell];

			/* The ring that was counted for this sleep will not come. */
			if (atomic_exchange(&subscription->entry->asleep, 0) && doorbell->rings > 1)
				doorbell->rings--;
			unlock(&subscription->peer->lock);
		}
	}
}

bool waiter_doze(struct waiter *waiter)
{
	prune(waiter);
	waiter->asleep = true;
	for (size_t i = 0; i < waiter->count; i++) {
		const struct subscription *subscription = &waiter->subscriptions[i];

		if (!subscription->entry->asleep && lock_subscription(subscription)) {
			struct doorbell *doorbell = &subscription->peer->doorbells[subscription->doorbell];

			if (doorbell->rings >= doorbell->capacity)
				empty_doorbell(subscription->peer, doorbell, false);
			doorbell->rings++;
			subscription->entry->asleep = 1;
			unlock(&subscription->peer->lock);
		}
	}
	return !waiter_has_mail(waiter);
}

size_t waiter_descriptors(const struct waiter *waiter, struct pollfd *entries)
{
	size_t count = 0;

	entries[count++] = (struct pollfd){ .fd = waiter->fd, .events = POLLIN };
	for (size_t i = 0; i < waiter->count; i++) {
		const struct subscription *subscription = &waiter->subscriptions[i];

		if (!lock_subscription(subscription))
			continue;
		if (!subscription->peer->broken && subscription->peer->channel.fd >= 0)
			entries[count++] =
				(struct pollfd){ .fd = subscription->peer->doorbells[subscription->doorbell].fd,
						 .events = POLLIN };
		unlock(&subscription->peer->lock);
	}
	return count;
}

void waiter_drain(struct waiter *waiter, int fd, bool hung_up)
{
	lock(&waiter->lock);
	if (fd == waiter->fd)
		sys(read, fd, &(uint64_t){ 0 }, sizeof(uint64_t));
	unlock(&waiter->lock);
	for (size_t i = 0; i < waiter->count; i++) {
		const struct subscription *subscription = &waiter->subscriptions[i];

		if (!lock_subscription(subscription))
			continue;
		if (fd == subscription->peer->doorbells[subscription->doorbell].fd)
			empty_doorbell(subscription->peer, &subscription->peer->doorbells[subscription->doorbell],
				       hung_up);
		unlock(&subscription->peer->lock);
	}
}

void waiter_trim(struct waiter *waiter, size_t count)
{
	while (waiter->count > count)
		give_doorbell_back(waiter, &waiter->subscriptions[--waiter->count]);
}

void waiter_close(struct waiter *waiter)
{
	lock(&waiters.lock);
	close_eventfd(waiter);
	unlock(&waiters.lock);
	waiter_trim(waiter, 0);
	pages_put(waiter->subscriptions, waiter->size);
	waiter->subscriptions = NULL;
	waiter->size = 0;
}

void waiters_close_descriptors(void)
{
	lock(&waiters.lock);
	for (struct waiter *waiter = LIST_FIRST(&waiters.open), *next; waiter; waiter = next) {
		next = LIST_NEXT(waiter, entry);
		if (waiter->adopt)
			close_eventfd(waiter);
	}
	unlock(&waiters.lock);
}

void waiters_forget(void)
{
	waiters = (struct waiters){ .lock = LOCK_OF(RANK_WAITER_LIST) };
}
