/*
 * A mutex that needs no set-up and that a fork child resets by assigning LOCK_OF. It is taken only inside a guard
 * (guard.h), so no signal handler runs while one is held.
 */
#pragma once

#include "rstream/base/check.h"
#include "rstream/base/common.h"

/* A thread takes locks only in this order, one of each rank at most. A checked build holds it to that. */
enum lock_rank {
	RANK_SERVICE = -7, /* starting and ending the service thread */
	RANK_LOADING, /* libfabric is being loaded, or a fork keeps that off */
	RANK_FORK, /* a fork is under way, or is kept off */
	RANK_OPENING, /* a transport is being opened */
	RANK_HARVEST, /* the events of an epoll set */
	RANK_TRUNK_RECEIVING,
	RANK_PLACEHOLDER, /* a descriptor's entry, while the descriptor changes */
	RANK_STREAM, /* is 0, so that zeroed memory has it */
	RANK_SPARE_WAITERS,
	RANK_WAITER_LIST,
	RANK_WAITER,
	RANK_PEER,
	RANK_TRUNK,
	RANK_CONNECTING, /* an endpoint is being made, or an exit waits for that */
	RANK_FABRIC, /* one libfabric domain, and all that belongs to it */
	RANK_SET_DESCRIPTOR,
	RANK_TABLE,
	RANK_FORK_SHARE,
	RANK_KEEPER,
	RANK_STATUS_TABLE,
	RANK_HISTORIES,
	RANK_DIAG, /* a question to the kernel about a socket, until its answer */
	RANK_SHARED_MEMORY,
	RANK_HIDDEN,
	RANK_POOL,
};

_Static_assert(RANK_STREAM == 0, "a zeroed lock is a stream's");

#define LOCK_OF(order)                                                                                                 \
	{                                                                                                              \
		.rank = (order)                                                                                        \
	}

enum { LOCK_FREE, LOCK_HELD, LOCK_WANTED };

/* One thread's word for "I am inside this lock by its bias". */
struct lock_holder {
	_Alignas(64) struct lock *_Atomic inside;
};

struct lock {
	_Atomic uint32_t word;
	int16_t rank;
	uint16_t streak; /* how often in a row `regular` has asked for the bias */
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

#ifdef FABSOCK_CHECKS
extern THREAD_LOCAL uint32_t lock_ranks_held;
#define LOCK_RANKS_HELD lock_ranks_held
#else
#define LOCK_RANKS_HELD (*(uint32_t[]){ 0 })
#endif

static inline uint32_t lock_bit(int rank)
{
	return UINT32_C(1) << (rank - RANK_SERVICE);
}

#define check_held(self)                                                                                               \
	check(LOCK_RANKS_HELD &lock_bit((self)->rank) &&                                                               \
	      ((self)->word || (lock_holder && lock_holder->inside == (self))))
#define check_none_held_from(rank) check(LOCK_RANKS_HELD < lock_bit(rank))

/* Having no wait, it needs no place in the order. */
static inline bool lock_try(struct lock *self)
{
	uint32_t expected = LOCK_FREE;
	bool taken = atomic_compare_exchange_strong_explicit(&self->word, &expected, LOCK_HELD, memory_order_acquire,
							     memory_order_relaxed);

	LOCK_RANKS_HELD |= taken ? lock_bit(self->rank) : 0;
	return taken;
}

static inline void lock(struct lock *self)
{
	check_none_held_from(self->rank);
	if (unlikely(!lock_try(self)))
		lock_wait(self);
	LOCK_RANKS_HELD |= lock_bit(self->rank);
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
	if (likely(load_acquire(&self->bias) == holder)) {
		LOCK_RANKS_HELD |= lock_bit(RANK_STREAM);
		return true;
	}
	store_release(&holder->inside, NULL);
	return false;
}

static inline void lock_leave_biased(void)
{
	LOCK_RANKS_HELD &= ~lock_bit(RANK_STREAM);
	store_release(&lock_holder->inside, NULL);
}

static inline void unlock(struct lock *self)
{
	check_held(self);
	LOCK_RANKS_HELD &= ~lock_bit(self->rank);
	if (unlikely(atomic_exchange_explicit(&self->word, LOCK_FREE, memory_order_release) == LOCK_WANTED))
		lock_wake(self);
}

/* For rare work outside the guard. It holds the process's id, so a fork child finds it free. It has no rank. */
struct pid_lock {
	_Atomic long holder;
};

void pid_lock(struct pid_lock *self);

static inline void pid_unlock(struct pid_lock *self)
{
	self->holder = 0;
}
