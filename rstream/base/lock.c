#include "rstream/base/lock.h"

#include <linux/futex.h>

#include "rstream/base/sys.h"

enum { SPINS = 50 };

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
