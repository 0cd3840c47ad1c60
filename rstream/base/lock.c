#include "rstream/base/lock.h"

#include <linux/futex.h>
#include <linux/membarrier.h>

#include "rstream/base/sys.h"

enum { SPINS = 50, HOLDERS = 256, STREAK_FOR_BIAS = 4096 };

#ifdef FABSOCK_CHECKS
THREAD_LOCAL uint32_t lock_ranks_held;
#endif
THREAD_LOCAL struct lock_holder *lock_holder;
/* Never reused, so that a holder outlives its thread. Later threads do without. */
static struct lock_holder holders[HOLDERS];
static _Atomic unsigned holders_taken;
static _Atomic enum { BIAS_UNASKED, BIAS_REFUSED, BIAS_ALLOWED } bias_state;

void lock_wait(struct lock *self)
{
	for (int i = 0; i < SPINS; i++) {
		if (load_relaxed(&self->word) == LOCK_FREE && lock_try(self))
			return;
		cpu_relax();
	}
	while (atomic_exchange_explicit(&self->word, LOCK_WANTED, memory_order_acquire) != LOCK_FREE)
		sys(futex, &self->word, FUTEX_WAIT_PRIVATE, LOCK_WANTED);
}

void lock_wake(struct lock *self)
{
	sys(futex, &self->word, FUTEX_WAKE_PRIVATE, 1);
}

void lock_revoke(struct lock *self)
{
	struct lock_holder *holder = self->bias;

	if (holder == lock_holder)
		return;
	self->bias = NULL;
	self->streak = 0;
	/* If a filter that we did not see forbids the barrier, time drains the other core's stores as well. */
	if (sys(membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED))
		sys_sleep(10 * MILLISECOND);
	for (int turns = 0; load_acquire(&holder->inside) == self; turns++)
		turns < SPINS ? cpu_relax() : sys_sleep(10 * MICROSECOND);
}

bool lock_ask_bias(struct lock *self)
{
	if (unlikely(!lock_holder) && load_relaxed(&holders_taken) < HOLDERS) {
		unsigned number = holders_taken++;

		lock_holder = number < HOLDERS ? &holders[number] : NULL;
	}
	self->streak = self->regular == lock_holder ? self->streak + 1 : 0;
	self->regular = lock_holder;
	if (self->streak < STREAK_FOR_BIAS)
		return true;
	self->streak = 0;
	if (bias_state == BIAS_ALLOWED)
		store_relaxed(&self->bias, lock_holder);
	return bias_state != BIAS_UNASKED;
}

void lock_allow_bias(void)
{
	if (bias_state == BIAS_UNASKED)
		bias_state = sys(membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) ? BIAS_REFUSED : BIAS_ALLOWED;
}

void lock_forget_bias(void)
{
	bias_state = BIAS_UNASKED;
}

void pid_lock(struct pid_lock *self)
{
	for (long process = sys(getpid); atomic_exchange(&self->holder, process) == process;)
		sys_sleep(MICROSECOND);
}
