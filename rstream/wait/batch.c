#include "rstream/wait/batch.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/loop.h"
#include "rstream/base/sys.h"
#include "rstream/wait/spin.h"

static void on_backstop(struct source *source, uint32_t events);

THREAD_LOCAL struct batch batch;
static struct source source = { on_backstop };
static struct batches {
	_Atomic int timer_fd, threads_due;
	_Atomic uint64_t backstop_at;
	_Atomic bool busy;
} batches = { .timer_fd = -1 };

static void on_backstop(struct source *unused, uint32_t events)
{
	(void)unused, (void)events;
	batches.backstop_at = 0;
	if (transport_unsent())
		transport_send_all();
}

static void send_all(void)
{
	cost_add(&spin_debt, COST_SEND);
	transport_send_all();
}

static bool may_hold(const struct link *link, unsigned frames, uint64_t now)
{
	if (!batching_expects_more(&batch, link, link->consumed, link_unread(link), now) && !batch_has_threads_due())
		return false;
	return frames < batching_enough_frames(&batch, load_relaxed(&spin_crowd.yielders),
					       load_relaxed(&batches.threads_due)) &&
	       !batching_is_due(frames, load_relaxed(&batches.backstop_at), now);
}

void batch_consider(const struct link *link, struct write_cost *cost)
{
	unsigned frames = transport_unsent();
	uint64_t now = link->kernel_queues ? clock_now() : 0;

	if (!link->kernel_queues) {
		send_all();
	} else if (!may_hold(link, frames, now)) {
		if (frames >= BATCH_FEWEST_FRAMES && batch.limit)
			store_relaxed(&batches.busy, true);
		send_all();
		batch.wrote_at = clock_now();
	} else if (batching_moves_backstop(frames, batches.backstop_at, now)) {
		batches.backstop_at = now + BATCH_BACKSTOP;
		sys(timerfd_settime, batches.timer_fd, TFD_TIMER_ABSTIME,
		    &(struct itimerspec){ .it_value = clock_timespec(now + BATCH_BACKSTOP) }, NULL);
	}
	cost_charge_write(&spin_debt, cost);
}

void batch_send_unless_followed(void)
{
	if (!batch_has_threads_due())
		send_all();
}

bool batch_was_busy(void)
{
	return atomic_exchange(&batches.busy, false);
}

void batch_thread_due(void)
{
	batches.threads_due++;
}

void batch_thread_ran(void)
{
	batches.threads_due--;
}

bool batch_has_threads_due(void)
{
	return load_relaxed(&batches.threads_due) > 0;
}

bool batch_open(void)
{
	if (batches.timer_fd >= 0)
		return true;

	int fd = HIDDEN(sys(timerfd_create, CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));

	/* Edge-triggered, so it is never read. */
	if (fd >= 0 && loop_watch(fd, EPOLLIN | EPOLLET, &source))
		hidden_close(&fd);
	batches.timer_fd = fd < 0 ? -1 : fd;
	return fd >= 0;
}

void batch_close(void)
{
	hidden_close(&(int){ atomic_exchange(&batches.timer_fd, -1) });
	batches.backstop_at = 0;
}

void batch_forget(void)
{
	batches = (struct batches){ .timer_fd = -1 };
}
