/* A thread or an epoll set that sleeps on descriptors, and the doorbells (rstream/peer/mailbox.h) that wake it. */
#pragma once

#include <poll.h>
#include <sys/queue.h>

#include "rstream/peer/mailbox.h"

struct subscription {
	struct peer *peer;
	struct mailbox_entry *entry;
	uint32_t generation, doorbell;
};

/* One thread at a time uses a waiter, but any may ring it. */
struct waiter {
	struct lock lock; /* over fd */
	_Atomic int fd; /* an eventfd for wake-ups from this process, or -1 */
	_Atomic bool asleep;
	struct subscription *subscriptions;
	size_t count, size;
	/* Adds a descriptor to those that the waiter sleeps on, or takes it out. NULL for a poller. */
	int (*adopt)(struct waiter *waiter, int fd, bool wanted);
	LIST_ENTRY(waiter) entry; /* among those with an eventfd */
};

void waiter_init(struct waiter *waiter, int (*adopt)(struct waiter *, int, bool));
/* Makes sure of the eventfd. */
bool waiter_open(struct waiter *waiter);
/* The waiter's doorbell on a channel, taken if need be; or -1. The caller has a stream attached there. */
int waiter_doorbell(struct waiter *waiter, struct peer *peer);
/* Wakes it if it sleeps. */
void waiter_ring(struct waiter *waiter);
bool waiter_has_mail(const struct waiter *waiter);
/* Calls `rung`, with no lock held, for each stream that a peer has marked. The stream may be closed by then. */
void waiter_collect(struct waiter *waiter, void (*rung)(void *owner, void *context), void *context);
/* Announces a sleep. False when there is mail already. */
bool waiter_doze(struct waiter *waiter);
/* After the last sleeper has woken: spares the peers their rings. */
void waiter_wake_up(struct waiter *waiter);
/* Fills in, for ppoll, at most 1 + count descriptors. */
size_t waiter_descriptors(const struct waiter *waiter, struct pollfd *entries);
/* Empties the doorbell with this socket, or the eventfd. With edge triggers that is due only at a hang-up. */
void waiter_drain(struct waiter *waiter, int fd, bool hung_up);
/* Gives back doorbells until it has no more than this. */
void waiter_trim(struct waiter *waiter, size_t count);
void waiter_close(struct waiter *waiter);
/* Closes the eventfds of all waiters, when the service thread ends. */
void waiters_close_descriptors(void);
void waiters_forget(void);
