/*
 * A mutex that needs no set-up and that a fork child resets by zeroing. It is taken only inside a guard (guard.h), so
 * no signal handler runs while one is held. The order of all locks is in rstream/stream/stream.h.
 */
#pragma once

#include "rstream/base/common.h"

enum { LOCK_FREE, LOCK_HELD, LOCK_WANTED };

/* One thread's word for "I am inside this lock by its bias". */
struct lock_holder {
	_Alignas(64) struct lock *_Atomic inside;
};

struct lock {
	_Atomic uint32_t word;
	uint32_t streak; /* how often in a row `regular` has asked for the bias */
	struct lock_holder *regular, *_Atomic bias;
};

extern THREAD_LOCAL struct lock_holder *lock_holder;

void lock_wait(struct lock *self);
void lock_wake(struct lock *self);
void lock_revoke(struct lock *self);
/* With the lock: biases it to this thread once it has asked often enough. False until lock_allow_bias has been called.
 */
bool lock_ask_bias(struct lock *self);
/* May take some milliseconds. */
void lock_allow_bias(void);
void lock_forget_bias(void);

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
	if (unlikely(load_relaxed(&self->bias)))
		lock_revoke(self);
}

/*
 * The thread that a lock is biased to enters it with no atomic instruction, one such lock at a time. It stores `inside`
 * and then loads `bias`; any other thread stores `bias`, has the kernel put a barrier into every running thread, and
 * then loads `inside`. So either the first sees the bias gone, or the second waits for it to leave.
 */
static inline bool lock_enter_biased(struct lock *self)
{
	struct lock_holder *holder = lock_holder;

	if (load_relaxed(&self->bias) != holder || !holder)
		return false;
	store_relaxed(&holder->inside, self);
	atomic_signal_fence(memory_order_seq_cst);
	if (likely(load_acquire(&self->bias) == holder))
		return true;
	store_release(&holder->inside, NULL);
	return false;
}

static inline void lock_leave_biased(void)
{
	store_release(&lock_holder->inside, NULL);
}

static inline void unlock(struct lock *self)
{
	if (unlikely(atomic_exchange_explicit(&self->word, LOCK_FREE, memory_order_release) == LOCK_WANTED))
		lock_wake(self);
}
