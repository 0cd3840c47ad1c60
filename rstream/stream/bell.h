/*
 * How a peer on this host wakes a thread that waits in poll or epoll, and says for which stream.
 *
 * A waiter holds one bell on each channel that it has streams on: a bitmap of seats in the channel's shared mailbox,
 * and a socket that is written only while the waiter sleeps. Bells are per channel, so that one peer cannot silence
 * another. The ringer marks the bitmap and then loads `asleep`; the waiter stores `asleep` and then loads the bitmap.
 */
#pragma once

#include <poll.h>

#include "rstream/stream/channel.h"

struct hookup {
	struct channel *channel;
	struct pigeonhole *hole;
	uint32_t generation, bell;
};

/* One thread at a time uses a waiter, but any may ring it. */
struct waiter {
	struct lock lock; /* over fd */
	_Atomic int fd; /* an eventfd for wake-ups from this process, or -1 */
	_Atomic bool asleep;
	struct hookup *hookups;
	size_t count, size;
	/* Adds a descriptor to those that the waiter sleeps on, or takes it out. NULL for a poller. */
	int (*adopt)(struct waiter *waiter, int fd, bool wanted);
	struct waiter *next, **back; /* among those with an eventfd */
};

void waiter_init(struct waiter *waiter, int (*adopt)(struct waiter *, int, bool));
/* Makes sure of the eventfd. */
bool waiter_open(struct waiter *waiter);
/* The waiter's bell on a channel, taken if need be; or -1. The caller has a stream seated there. */
int waiter_bell(struct waiter *waiter, struct channel *channel);
/* Wakes it if it sleeps. */
void waiter_ring(struct waiter *waiter);
bool waiter_has_mail(const struct waiter *waiter);
/* Calls `rung`, with no lock held, for each stream that a peer has marked. The stream may be closed by then. */
void waiter_collect(struct waiter *waiter, void (*rung)(struct stream *stream, void *context), void *context);
/* Announces a sleep. False when there is mail already. */
bool waiter_doze(struct waiter *waiter);
/* Fills in, for ppoll, at most 1 + count descriptors. */
size_t waiter_descriptors(const struct waiter *waiter, struct pollfd *entries);
/* Empties the bell with this socket, or the eventfd. */
void waiter_drain(struct waiter *waiter, int fd);
/* Gives back bells until it has no more than this. */
void waiter_trim(struct waiter *waiter, size_t count);
void waiter_close(struct waiter *waiter);
/* Closes the eventfds of all waiters, when the service thread ends. */
void waiters_close_descriptors(void);
void waiters_forget(void);

/* Rings the peer's bells for the stream that has this handle there. */
void bells_ring(struct channel *channel, uint32_t bells, uint64_t peer_handle);

/* For the channel, on the service thread. They are false when the channel cannot go on. */
bool bells_make_mailbox(struct channel *channel);
bool bells_take_mailbox(struct channel *channel, int fd);
bool bells_take_bell(struct channel *channel, uint32_t number, int *fd);
void bells_close(struct channel *channel);
