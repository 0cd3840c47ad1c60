#include "rstream/wait/sleep.h"

#include <errno.h>
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/sys.h"
#include "rstream/wait/spin.h"

struct cancellation {
	void (*undo)(void *);
	void *argument;
	enum progress_duty duty;
};

static void on_cancel(void *pointer)
{
	struct cancellation *cancellation = pointer;

	progress_after_sleep(cancellation->duty);
	cancellation->undo(cancellation->argument);
	guard_leave();
}

long sleep_on_duty(const long call[7], uint64_t deadline, enum progress_duty duty, void (*undo)(void *), void *argument)
{
	check_none_held_from(RANK_SERVICE);
	struct cancellation cancellation = { undo, argument, duty };
	volatile long result = -EINTR;
	int type;

	cost_add(&spin_debt, spin_record.crowded_until ? COST_CROWDED_SLEEP : COST_SLEEP);
	guard.timeout = clock_timespec(least(deadline == NEVER ? NEVER : clock_left(deadline), 1000000 * SECOND));
	atomic_signal_fence(memory_order_seq_cst);
	pthread_cleanup_push(on_cancel, &cancellation);
	/* Cancellation can strike only here, where nothing is half done. */
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type); // NOLINT(concurrency-thread-canceltype-asynchronous)
	if (!guard.interrupted)
		result = sys_call(call[0], call[1], call[2], call[3], call[4], call[5], call[6]);
	pthread_setcanceltype(type, NULL);
	guard_await_cancel_signal();
	pthread_cleanup_pop(0);
	progress_after_sleep(cancellation.duty);
	return result;
}

long sleep_in_call(const long call[7], uint64_t deadline, void (*undo)(void *), void *argument)
{
	return sleep_on_duty(call, deadline, progress_before_sleep(), undo, argument);
}

long sleep_in_poll(struct pollfd *entries, size_t count, const sigset_t *mask, uint64_t deadline, void (*undo)(void *),
		   void *argument)
{
	enum progress_duty duty = progress_claim_watch(&entries[count]) ? PROGRESS_WATCHER : progress_before_sleep();
	long call[7] = { SYS_ppoll,  (long)entries, count + (duty == PROGRESS_WATCHER), (long)&guard.timeout,
			 (long)mask, _NSIG / 8 };
	long result = sleep_on_duty(call, deadline, duty, undo, argument);

	return result < 0 ? result : 0;
}
