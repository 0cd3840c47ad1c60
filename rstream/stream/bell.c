#include "rstream/stream/bell.h"

#include <errno.h>
#include <sys/eventfd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/shared.h"
#include "rstream/base/sys.h"
#include "rstream/stream/spin.h"

enum { WORDS = CHANNEL_STREAMS / 64, WORDS_IN_GROUP = WORDS / 64 };

struct pigeonhole {
	_Alignas(128) _Atomic uint64_t groups; /* which groups of words may have a mark */
	_Atomic uint32_t asleep;
	_Atomic uint64_t seats[WORDS];
};

struct mailbox {
	struct pigeonhole holes[CHANNEL_BELLS][2]; /* by the waiter's side */
};

static struct lock list_lock;
static struct waiter *open_waiters;

bool bells_make_mailbox(struct channel *channel)
{
	int fd = shared_create("fabsock-mailbox", sizeof(struct mailbox));
	bool made = fd >= 0 && bells_take_mailbox(channel, fd) &&
		    channel_send_with(channel, &(struct message){ .type = MESSAGE_MAILBOX }, fd);

	hidden_close(&fd);
	return made;
}

bool bells_take_mailbox(struct channel *channel, int fd)
{
	if (channel->mailbox || fd < 0)
		return false;
	channel->mailbox = shared_map(fd, sizeof(struct mailbox));
	return channel->mailbox;
}

static void ring(int fd)
{
	if (fd >= 0)
		sys(sendto, fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

bool bells_take_bell(struct channel *channel, uint32_t number, int *fd)
{
	int domain = 0;

	if (number >= CHANNEL_BELLS || channel->bells[number].peer_fd >= 0)
		return false;
	/* Anything else could lead our byte into a connection of the program's. */
	if (*fd >= 0 &&
	    (sys(getsockopt, *fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){ sizeof domain }) || domain != AF_UNIX))
		return false;
	lock(&channel->lock);
	channel->deaf |= *fd < 0;
	channel->bells[number].peer_fd = *fd;
	ring(*fd); /* for what happened while it was on its way */
	*fd = -1;
	unlock(&channel->lock);
	return true;
}

void bells_close(struct channel *channel)
{
	for (unsigned i = 0; i < CHANNEL_BELLS; i++) {
		hidden_close(&channel->bells[i].fd);
		hidden_close(&channel->bells[i].unsent);
		hidden_close(&channel->bells[i].peer_fd);
	}
	if (channel->mailbox)
		shared_unmap(channel->mailbox);
	channel->mailbox = NULL;
}

void bells_ring(struct channel *channel, uint32_t bells, uint64_t peer_handle)
{
	uint32_t seat = channel_seat_number(peer_handle);

	for (bells &= (UINT32_C(1) << CHANNEL_BELLS) - 1; bells; bells &= bells - 1) {
		unsigned number = __builtin_ctz(bells);
		struct pigeonhole *hole = &channel->mailbox->holes[number][!channel->side];

		hole->seats[seat / 64] |= UINT64_C(1) << seat % 64;
		hole->groups |= UINT64_C(1) << seat / 64 / WORDS_IN_GROUP;
		if (!hole->asleep || !atomic_exchange(&hole->asleep, 0))
			continue;
		/* The seated stream keeps the socket open, so the peer is woken with no lock that it could preempt. */
		lock(&channel->lock);
		int fd = channel->bells[number].peer_fd;

		unlock(&channel->lock);
		ring(fd);
		spin_record.woke_peer = true;
	}
}

void waiter_init(struct waiter *waiter, int (*adopt)(struct waiter *, int, bool))
{
	*waiter = (struct waiter){ .fd = -1, .adopt = adopt };
}

static int adopt(struct waiter *waiter, int fd)
{
	return fd < 0 ? fd : waiter->adopt ? waiter->adopt(waiter, fd, true) : 0;
}

bool waiter_open(struct waiter *waiter)
{
	if (likely(load_relaxed(&waiter->fd) >= 0))
		return true;
	lock(&list_lock);
	lock(&waiter->lock);
	if (waiter->fd < 0) {
		int fd = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));

		if (adopt(waiter, fd) < 0) {
			hidden_close(&fd);
		} else {
			waiter->fd = fd;
			waiter->next = open_waiters;
			waiter->back = &open_waiters;
			if (open_waiters)
				open_waiters->back = &waiter->next;
			open_waiters = waiter;
		}
	}

	bool open = waiter->fd >= 0;

	unlock(&waiter->lock);
	unlock(&list_lock);
	return open;
}

static void close_eventfd(struct waiter *waiter)
{
	lock(&waiter->lock);
	if (waiter->fd >= 0) {
		hidden_close(&(int){ atomic_exchange(&waiter->fd, -1) });
		*waiter->back = waiter->next;
		if (waiter->next)
			waiter->next->back = waiter->back;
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

/* Locks the hookup's channel, unless that is gone. */
static bool lock_hookup(const struct hookup *hookup)
{
	lock(&hookup->channel->lock);
	if (hookup->channel->generation == hookup->generation)
		return true;
	unlock(&hookup->channel->lock);
	return false;
}

static bool make_bell(struct channel *channel, struct bell *bell)
{
	int pair[2] = { -1, -1 };

	lock(&hidden_lock);
	sys(socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair);
	bell->fd = hidden_adopt(pair[0]);
	bell->unsent = hidden_adopt(pair[1]);
	unlock(&hidden_lock);
	if (bell->fd < 0 || bell->unsent < 0) {
		hidden_close(&bell->fd);
		hidden_close(&bell->unsent);
		return false;
	}
	channel_flush(channel);
	return true;
}

static int take_bell(struct channel *channel)
{
	int number = 0;

	lock(&channel->lock);
	while (number < CHANNEL_BELLS && channel->bells[number].taken)
		number++;
	if (number < CHANNEL_BELLS && (channel->bells[number].fd >= 0 || make_bell(channel, &channel->bells[number])))
		channel->bells[number].taken = true;
	else
		number = -1;
	unlock(&channel->lock);
	return number;
}

static void give_bell_back(struct waiter *waiter, const struct hookup *hookup)
{
	if (!lock_hookup(hookup))
		return;
	if (waiter->adopt)
		waiter->adopt(waiter, hookup->channel->bells[hookup->bell].fd, false);
	hookup->channel->bells[hookup->bell].taken = false;
	unlock(&hookup->channel->lock);
}

static void prune(struct waiter *waiter)
{
	for (size_t i = waiter->count; i--;)
		if (load_relaxed(&waiter->hookups[i].channel->generation) != waiter->hookups[i].generation)
			waiter->hookups[i] = waiter->hookups[--waiter->count];
}

int waiter_bell(struct waiter *waiter, struct channel *channel)
{
	for (size_t i = 0; i < waiter->count; i++)
		if (waiter->hookups[i].channel == channel && waiter->hookups[i].generation == channel->generation)
			return waiter->hookups[i].bell;
	prune(waiter);
	if (!pages_reserve(&waiter->hookups, &waiter->size, (waiter->count + 1) * sizeof(struct hookup)))
		return -1;

	int number = take_bell(channel);

	if (number < 0)
		return -1;

	struct hookup hookup = { channel, &channel->mailbox->holes[number][channel->side], channel->generation,
				 number };

	if (adopt(waiter, channel->bells[number].fd) < 0) {
		give_bell_back(waiter, &hookup);
		return -1;
	}
	waiter->hookups[waiter->count++] = hookup;
	return number;
}

bool waiter_has_mail(const struct waiter *waiter)
{
	for (size_t i = 0; i < waiter->count; i++)
		if (waiter->hookups[i].hole->groups)
			return true;
	return false;
}

static void collect_word(const struct hookup *hookup, unsigned word, void (*rung)(struct stream *, void *),
			 void *context)
{
	struct channel *channel = hookup->channel;
	struct stream *streams[64];
	size_t found = 0;

	if (!hookup->hole->seats[word] || !lock_hookup(hookup))
		return;
	for (uint64_t marks = atomic_exchange(&hookup->hole->seats[word], 0); marks; marks &= marks - 1) {
		unsigned seat = word * 64 + __builtin_ctzll(marks);

		if (seat < channel->seats_used && channel->seats[seat].stream)
			streams[found++] = channel->seats[seat].stream;
	}
	unlock(&channel->lock);
	for (size_t i = 0; rung && i < found; i++)
		rung(streams[i], context);
}

void waiter_collect(struct waiter *waiter, void (*rung)(struct stream *stream, void *context), void *context)
{
	bool stale = false;

	for (size_t i = 0; i < waiter->count; i++) {
		const struct hookup *hookup = &waiter->hookups[i];

		if (!hookup->hole->groups)
			continue;
		if (!lock_hookup(hookup)) {
			stale = true;
			continue;
		}

		uint64_t groups = atomic_exchange(&hookup->hole->groups, 0);

		unlock(&hookup->channel->lock);
		for (; groups; groups &= groups - 1)
			for (unsigned word = 0; word < WORDS_IN_GROUP; word++)
				collect_word(hookup, __builtin_ctzll(groups) * WORDS_IN_GROUP + word, rung, context);
	}
	if (stale)
		prune(waiter);
}

bool waiter_doze(struct waiter *waiter)
{
	prune(waiter);
	waiter->asleep = true;
	for (size_t i = 0; i < waiter->count; i++) {
		const struct hookup *hookup = &waiter->hookups[i];

		if (!hookup->hole->asleep && lock_hookup(hookup)) {
			hookup->hole->asleep = 1;
			unlock(&hookup->channel->lock);
		}
	}
	return !waiter_has_mail(waiter);
}

size_t waiter_descriptors(const struct waiter *waiter, struct pollfd *entries)
{
	size_t count = 0;

	entries[count++] = (struct pollfd){ .fd = waiter->fd, .events = POLLIN };
	for (size_t i = 0; i < waiter->count; i++) {
		const struct hookup *hookup = &waiter->hookups[i];

		if (!lock_hookup(hookup))
			continue;
		if (!hookup->channel->broken && hookup->channel->fd >= 0)
			entries[count++] =
				(struct pollfd){ .fd = hookup->channel->bells[hookup->bell].fd, .events = POLLIN };
		unlock(&hookup->channel->lock);
	}
	return count;
}

void waiter_drain(struct waiter *waiter, int fd)
{
	char bytes[256];

	lock(&waiter->lock);
	if (fd == waiter->fd)
		sys(read, fd, bytes, sizeof(uint64_t));
	unlock(&waiter->lock);
	for (size_t i = 0; i < waiter->count; i++) {
		const struct hookup *hookup = &waiter->hookups[i];

		if (!lock_hookup(hookup))
			continue;
		if (fd == hookup->channel->bells[hookup->bell].fd && sys(read, fd, bytes, sizeof bytes) == 0)
			channel_break(hookup->channel);
		unlock(&hookup->channel->lock);
	}
}

void waiter_trim(struct waiter *waiter, size_t count)
{
	while (waiter->count > count)
		give_bell_back(waiter, &waiter->hookups[--waiter->count]);
}

void waiter_close(struct waiter *waiter)
{
	lock(&list_lock);
	close_eventfd(waiter);
	unlock(&list_lock);
	waiter_trim(waiter, 0);
	pages_put(waiter->hookups, waiter->size);
	waiter->hookups = NULL;
	waiter->size = 0;
}

void waiters_close_descriptors(void)
{
	lock(&list_lock);
	for (struct waiter *waiter = open_waiters, *next; waiter; waiter = next) {
		next = waiter->next;
		if (waiter->adopt)
			close_eventfd(waiter);
	}
	unlock(&list_lock);
}

void waiters_forget(void)
{
	list_lock = (struct lock){ 0 };
	open_waiters = NULL;
}
