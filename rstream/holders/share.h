/*
 * What processes that share a socket or an epoll set by fork know of each other, through a cell in shared memory.
 *
 * Ordering. An owner stores `ownership` and then loads `users`; a newcomer adds to `users` and then loads `ownership`.
 * So either the owner stays off its link, or the newcomer waits for it to leave.
 *
 * Processes that hold a socket by exec or SCM_RIGHTS have no cell in common. There a socket stays on the kernel until
 * the others are known to have let go of it, from the ledger or from its stamps.
 */
#pragma once

#include "rstream/base/clock.h"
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
	/* What newcomers that could not wait, and may be gone by now, have left to the owner; see claim.h. */
	_Atomic bool refused;
	_Atomic uint8_t shutdowns;
	_Atomic uint8_t overdue; /* as in fork_share */
};

struct fork_share {
	struct share_cell *_Atomic cell; /* NULL until the first fork */
	struct share_arena *arena;
	enum ownership ownership;
	int peer;
	bool user;
	/* Directions, as bits, whose timeout is negative. The kernel does not show that, so relatives tell each other.
	 */
	uint8_t overdue;
	bool borrowed; /* it came by exec, and the ledger waits for its close */
	_Atomic uint64_t loan; /* the first in the ledger that is not known to be repaid */
	/* The inode of the Unix socket by which it came, until its sender releases it; and of the one that it went to.
	 */
	_Atomic uint32_t came_by;
	uint32_t went_to;
};

/* Held across fork. */
extern struct lock share_lock;

/* With share_lock, before a fork: makes room for so many new cells, then shares each file as used here or not. */
bool share_reserve(size_t cells);
void share_share(struct fork_share *share, bool used);

/* How long an owner is awaited by a call that can do without it, and by one that cannot; and how often they look. */
#define SHARE_PATIENCE (240 * MILLISECOND)
#define SHARE_LONGEST_WAIT (5 * SECOND)
#define SHARE_RETRY (20 * MILLISECOND)

enum share_claim { SHARE_CLAIMED, SHARE_BYTES_LOST /* by the owner's death */, SHARE_STILL_OWNED };

/* Counts this process as a user, and waits for any owner to hand back. */
enum share_claim share_claim_until(struct fork_share *share, uint64_t deadline);
/* The same for SHARE_PATIENCE, or not at all while the owner is known to be silent. */
enum share_claim share_claim_briefly(struct fork_share *share);
/* For a use out of our sight: ends after SHARE_LONGEST_WAIT. False when bytes are lost, or might come twice. */
bool share_claim(struct fork_share *share);
/* For an owner that may just have let go: does what the calls that could not wait for that have left to it. */
void share_catch_up(const struct fork_share *share, int fd);
void share_leave(struct fork_share *share);
void share_drop(struct fork_share *share);
/* False, with no ownership taken, when a first ownership finds another user. */
bool share_set_ownership(struct fork_share *share, enum ownership ownership, int peer);
/* It may now be anywhere: no other process is to take itself for the only user. */
void share_pin(struct fork_share *share, enum reason reason);
/* Why this process is not the socket's only user, after a fresh look at those that had it by exec or SCM_RIGHTS. */
enum reason share_obstacle(struct fork_share *share, int fd);

void share_set_overdue(struct fork_share *share, enum direction direction, bool overdue);

/* In a fork child. */
struct fork_share share_inherited(const struct fork_share *share);
void share_note_birth(void);

/* The socket on which the service thread hears from newcomers, or a negative errno. */
int share_listen(void);

static inline bool share_is_contested(const struct fork_share *share)
{
	const struct share_cell *cell = share->cell;

	return share->loan || share->came_by || (cell && (cell->users > 1 || cell->pin || cell->refused));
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

static inline unsigned share_overdue(const struct fork_share *share)
{
	const struct share_cell *cell = share->cell;

	return cell ? cell->overdue : share->overdue;
}
