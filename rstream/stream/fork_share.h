/*
 * What processes that share a socket or an epoll set by fork know of each other, through a cell in shared memory.
 *
 * Ordering. An owner stores `ownership` and then loads `users`; a newcomer adds to `users` and then loads `ownership`.
 * So either the owner stays off its link, or the newcomer waits for it to leave.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/base/reason.h"
#include "rstream/protocol/epoch.h"

struct share_cell {
	_Atomic uint32_t users, ownership, pin;
	_Atomic uint32_t version; /* of an epoll set's contents */
	_Atomic uint64_t owner_name;
	_Atomic uint64_t pid_space; /* names the PID namespace of the next two */
	_Atomic int32_t owner, peer; /* process ids */
	_Atomic bool orphaned; /* an owner died on its link */
};

struct fork_share {
	struct share_cell *_Atomic cell; /* NULL until the first fork */
	struct share_arena *arena;
	enum ownership ownership;
	int peer;
	bool user;
};

/* Held across fork. */
extern struct lock share_lock;

/* With share_lock, before a fork: makes room for so many new cells, then shares each file as used here or not. */
bool share_reserve(size_t cells);
void share_share(struct fork_share *share, bool used);

/* Counts this process as a user, and waits for any owner to hand back. False when the owner's death lost bytes. */
bool share_claim(struct fork_share *share);
void share_leave(struct fork_share *share);
void share_drop(struct fork_share *share);
/* False, with no ownership taken, when a first ownership finds another user. */
bool share_set_ownership(struct fork_share *share, enum ownership ownership, int peer);
void share_pin(struct fork_share *share, enum reason reason);

/* In a fork child. */
void share_note_birth(void);

/* The socket on which the service thread hears from newcomers, or a negative errno. */
int share_listen(void);

static inline bool share_is_contested(const struct fork_share *share)
{
	const struct share_cell *cell = share->cell;

	return cell && (cell->users > 1 || cell->pin);
}

static inline bool share_lost_owner(const struct fork_share *share)
{
	const struct share_cell *cell = share->cell;

	return cell && cell->orphaned;
}

static inline enum reason share_pin_of(const struct fork_share *share)
{
	const struct share_cell *cell = share->cell;

	return cell ? cell->pin : REASON_NONE;
}
