#include "rstream/wait/batch.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/loop.h"
#include "rstream/base/sys.h"
#include "rstream/wait/crowd.h"

enum { FEWEST_FRAMES = 8, FEWEST_SLEEPERS = 3, STREAMING_FRAMES = 16, MOST_FRAMES = 128, STREAMING_FROM = 4 };
/* The timer delays too few of the writes in a longer burst to matter. */
enum { LONGEST_BURST = 1024 };

static const uint64_t BACKSTOP = 180 * MICROSECOND, PAUSE = 20 * MICROSECOND;

static void on_backstop(struct source *source, uint32_t events);

THREAD_LOCAL struct batch batch;
static struct source source = { on_backstop };
static _Atomic int timer_fd = -1;
static _Atomic uint64_t backstop_at;
static _Atomic int threads_due;
static _Atomic bool busy;

static void on_backstop(struct source *unused, uint32_t events)
{
	(void)unused, (void)events;
	backstop_at = 0;
	if (transport_unsent())
		transport_send_all();
}

/*
 * While batches keep leaving by themselves, the timer is pushed ahead of them and never fires. That costs a system call
 * in every half of its time, where a timer that fired would cost a switch of threads.
 */
static void arm_backstop(uint64_t now)
{
	if (backstop_at > now + BACKSTOP / 3)
		return;
	backstop_at = now + BACKSTOP;
	sys(timerfd_settime, timer_fd, TFD_TIMER_ABSTIME,
	    &(struct itimerspec){ .it_value = clock_timespec(now + BACKSTOP) }, NULL);
}

/* The thread has read this stream empty since its last write. On a loaded machine that may take no wait. */
static bool is_answer(const struct link *link)
{
	return link == batch.link && link->consumed != batch.consumed && !link_unread(link);
}

static bool is_streaming(void)
{
	return batch.writes_in_a_row >= STREAMING_FROM + batch.prompt_writes;
}

/* A thread that writes in bursts, and never waits in our sight, would leave the end of each to the timer. */
static void count_write(uint64_t now)
{
	uint64_t pause = now - batch.wrote_at;

	if (pause >= BACKSTOP / 3 && is_streaming() && batch.writes_in_a_row < LONGEST_BURST)
		batch.prompt_writes = 2 * batch.writes_in_a_row;
	if (pause >= PAUSE)
		batch.writes_in_a_row = 0;
	batch.writes_in_a_row += batch.writes_in_a_row < 4 * LONGEST_BURST;
	batch.wrote_at = now;
}

static bool more_will_follow(const struct link *link, uint64_t now)
{
	if (is_answer(link))
		batch.writes_in_a_row = 0;
	batch.link = link;
	batch.consumed = link->consumed;
	batch.events -= batch.events > 0;
	count_write(now);
	return batch.events || batch.loaded || is_streaming() || batch_has_threads_due();
}

/* Half of the events or of the threads, so that the peer has work while we do the other half. */
static unsigned enough_frames(void)
{
	if (batch.limit)
		return most(batch.limit, FEWEST_FRAMES);
	if (is_streaming())
		return STREAMING_FRAMES;

	unsigned others = crowd_yielders();
	int due = load_relaxed(&threads_due);

	/* Sleepers are not counted, but half of them have run when as many frames wait as threads do. */
	return others ? others / 2 + 1 : (unsigned)most(due, FEWEST_SLEEPERS);
}

/* A push that comes just before the timer saves a switch of threads. */
static bool is_ripe(unsigned frames, uint64_t now)
{
	uint64_t due = load_relaxed(&backstop_at);

	return frames >= least(enough_frames(), MOST_FRAMES) || (frames > 1 && due && now + PAUSE >= due);
}

static void send_all(void)
{
	toll_add(TOLL_SEND);
	transport_send_all();
}

void batch_consider(const struct link *link, struct effort *effort)
{
	unsigned frames = transport_unsent();
	uint64_t now = link->batches ? clock_now() : 0;

	if (!link->batches) {
		send_all();
	} else if (!more_will_follow(link, now) || is_ripe(frames, now)) {
		if (frames >= FEWEST_FRAMES && batch.limit)
			store_relaxed(&busy, true);
		send_all();
		batch.wrote_at = clock_now();
	} else if (frames == 1 || !backstop_at) {
		/* Only the first frame of a batch may move the timer, or it could wait for ever. */
		arm_backstop(now);
	}
	toll_charge_write(effort);
}

void batch_send_unless_followed(void)
{
	if (!batch_has_threads_due())
		send_all();
}

bool batch_was_busy(void)
{
	return atomic_exchange(&busy, false);
}

void batch_thread_due(void)
{
	threads_due++;
}

void batch_thread_ran(void)
{
	threads_due--;
}

bool batch_has_threads_due(void)
{
	return load_relaxed(&threads_due) > 0;
}

bool batch_open(void)
{
	if (timer_fd >= 0)
		return true;

	int fd = HIDDEN(sys(timerfd_create, CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));

	/* Edge-triggered, so it is never read. */
	if (fd >= 0 && loop_watch(fd, EPOLLIN | EPOLLET, &source))
		hidden_close(&fd);
	timer_fd = fd < 0 ? -1 : fd;
	return fd >= 0;
}

void batch_close(void)
{
	hidden_close(&(int){ atomic_exchange(&timer_fd, -1) });
	backstop_at = 0;
}

void batch_forget(void)
{
	timer_fd = -1;
	backstop_at = 0;
	threads_due = 0;
}
