/*
 * What processes that share a socket or an epoll set by fork know of each other, through a cell in shared memory.
 *
 * Ordering. An owner stores `grip` and then loads `users`; a newcomer adds to `users` and then loads `grip`. So either
 * the owner stays off its link, or the newcomer waits for it to leave.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/base/reason.h"

enum grip {
	GRIP_NONE,
	GRIP_LINK, /* if the owner dies, its peer mends the stream */
	GRIP_HAZARD, /* if the owner dies, nobody knows what the anchor lacks or repeats */
};

struct cell {
	_Atomic uint32_t users, grip, pin;
	_Atomic uint32_t version; /* of an epoll set's contents */
	_Atomic uint64_t owner_name;
	_Atomic uint64_t pid_space; /* names the PID namespace of the next two */
	_Atomic int32_t owner, peer; /* process ids */
	_Atomic bool orphaned; /* an owner died on its link */
};

struct kin {
	struct cell *_Atomic cell; /* NULL until the first fork */
	struct arena *arena;
	enum grip grip;
	int peer;
	bool user;
};

/* Held across fork. */
extern struct lock kin_lock;

/* With kin_lock, before a fork: makes room for so many new cells, then shares each file as used here or not. */
bool kin_reserve(size_t cells);
void kin_share(struct kin *kin, bool used);

/* Counts this process as a user, and waits for any owner to hand back. False when the owner's death lost bytes. */
bool kin_claim(struct kin *kin);
void kin_leave(struct kin *kin);
void kin_drop(struct kin *kin);
/* False, with no grip taken, when a first grip finds another user. */
bool kin_grip(struct kin *kin, enum grip grip, int peer);
void kin_pin(struct kin *kin, enum reason reason);

/* In a fork child. */
void kin_note_birth(void);

/* The socket on which the service thread hears from newcomers, or a negative errno. */
int kin_listen(void);

static inline bool kin_is_contested(const struct kin *kin)
{
	const struct cell *cell = kin->cell;

	return cell && (cell->users > 1 || cell->pin);
}

static inline bool kin_lost_owner(const struct kin *kin)
{
	const struct cell *cell = kin->cell;

	return cell && cell->orphaned;
}

static inline enum reason kin_pin_of(const struct kin *kin)
{
	const struct cell *cell = kin->cell;

	return cell ? cell->pin : REASON_NONE;
}
