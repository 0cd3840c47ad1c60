/*
 * A mutex that needs no set-up and that a fork child resets by zeroing. It is taken only inside a guard (guard.h), so
 * no signal handler runs while one is held. The order of all locks is in rstream/stream/stream.h.
 */
#pragma once

#include "rstream/base/common.h"

enum { LOCK_FREE, LOCK_HELD, LOCK_WANTED };

struct lock {
	_Atomic uint32_t word;
};

void lock_wait(struct lock *self);
void lock_wake(struct lock *self);

static inline bool lock_try(struct lock *self)
{
	uint32_t expected = LOCK_FREE;

	return atomic_compare_exchange_strong_explicit(&self->word, &expected, LOCK_HELD, memory_order_acquire,
						       memory_order_relaxed);
}

static inline void lock(struct lock *self)
{
	if (unlikely(!lock_try(self)))
		lock_wait(self);
}

static inline void unlock(struct lock *self)
{
	if (unlikely(atomic_exchange_explicit(&self->word, LOCK_FREE, memory_order_release) == LOCK_WANTED))
		lock_wake(self);
}
