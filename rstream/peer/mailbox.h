/*
 * How a peer on this host wakes a thread that waits in poll or epoll, and says for which stream.
 *
 * A waiter holds one doorbell at each peer that it has streams with: a bitmap of slots in their shared mailbox, and a
 * socket that is written only while the waiter sleeps. So one peer cannot silence another. The ringer marks the bitmap
 * and then loads `asleep`; the waiter stores `asleep` and then loads the bitmap.
 */
#pragma once

#include "rstream/peer/peer.h"

enum { MAILBOX_WORDS = PEER_STREAMS / 64, MAILBOX_GROUP = MAILBOX_WORDS / 64 };

struct mailbox_entry {
	_Alignas(128) _Atomic uint64_t groups; /* which groups of words may have a mark */
	_Atomic uint32_t asleep;
	_Atomic uint64_t slots[MAILBOX_WORDS];
};

struct mailbox {
	struct mailbox_entry entries[PEER_DOORBELLS][2]; /* by the waiter's side */
};

/* Any thread: rings the peer's doorbells for the stream that has this handle there. Returns whether one slept. */
bool mailbox_ring(struct peer *peer, uint32_t doorbells, uint64_t peer_handle);

/* Service thread only. They are false when the channel cannot go on. */
bool mailbox_create(struct peer *peer);
bool mailbox_take(struct peer *peer, int fd);
bool mailbox_take_doorbell(struct peer *peer, uint32_t number, int *fd);
void mailbox_close(struct peer *peer);
