#include "rstream/stream/pump.h"

#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/link/fabric.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/service.h"

enum { ROUNDS = 16 };

static const uint64_t STANDBY = 2 * MILLISECOND;

static void on_ready(struct source *source, uint32_t events);
static void on_timer(struct timer *timer);
static void on_job(struct job *job);

_Atomic unsigned pump_links;
struct lock pump_loading;
static struct source source = { on_ready };
static struct timer timer = { .fire = on_timer };
static struct job job = { .run = on_job };
static _Atomic int wait_fd = -1;
static _Atomic unsigned sleepers, drivers;
static _Atomic bool driven, armed;
static bool loaded;

static void on_change(void *owner)
{
	struct stream *stream = owner;

	lock(&stream->lock);
	if (stream_is_engaged(stream) && stream->link && !stream_is_on_shm(stream)) {
		stream->link->ops->refresh_rx(stream->link);
		if (stream->link->state != LINK_UP || stream->route[RX] != ROUTE_FABRIC ||
		    stream->route[TX] != ROUTE_FABRIC)
			epoch_step(stream);
		stream_wake(stream);
	}
	stream_unlock(stream);
}

static void arm(void)
{
	if (!atomic_exchange(&armed, true))
		loop_rewatch(wait_fd, EPOLLIN | EPOLLONESHOT, &source);
}

static void serve(void)
{
	uint64_t pause = 0;

	if (wait_fd < 0)
		return;
	for (int round = 0; round < ROUNDS && !pause; round++) {
		fabric_progress(on_change, true);
		/* A caller that counts itself asleep after this load finds the descriptor unarmed, and arms it. */
		if (atomic_exchange(&driven, false) && !sleepers) {
			pause = STANDBY;
		} else {
			pause = fabric_may_sleep();
			if (pause)
				arm();
		}
	}
	loop_schedule(&timer, pause == NEVER ? NEVER : clock_now() + pause);
}

static void on_ready(struct source *unused, uint32_t events)
{
	(void)unused, (void)events;
	armed = false;
	serve();
}

static void on_timer(struct timer *unused)
{
	(void)unused;
	serve();
}

static void on_job(struct job *unused)
{
	(void)unused;
	serve();
}

enum reason pump_prepare(const struct transport *transport, const struct tuple *anchor)
{
	lock(&pump_loading);
	enum reason why = fabric_prepare(transport, anchor);

	unlock(&pump_loading);
	loaded = true;
	if (!why && wait_fd < 0) {
		if (loop_watch(fabric_wait_fd(), EPOLLIN | EPOLLONESHOT, &source))
			return REASON_DESCRIPTORS;
		wait_fd = fabric_wait_fd();
		armed = true;
	}
	return why;
}

void pump_link_opened(void)
{
	pump_links++;
	loop_post(&job);
}

void pump_link_closed(void)
{
	pump_links--;
}

/* Keeps the fabric and the loop open for a thread that holds no link itself. */
static bool enter(void)
{
	drivers++;
	if (pump_links)
		return true;
	drivers--;
	return false;
}

void pump_drive(void)
{
	if (!enter())
		return;
	store_relaxed(&driven, true);
	fabric_progress(on_change, false);
	drivers--;
}

bool pump_before_sleep(void)
{
	if (likely(!load_relaxed(&pump_links)) || !enter())
		return false;
	sleepers++;
	driven = false;
	if (fabric_may_sleep() == NEVER)
		arm();
	else
		loop_post(&job);
	drivers--;
	return true;
}

void pump_after_sleep(bool counted)
{
	if (counted)
		sleepers--;
}

void pump_shut_down(void)
{
	while (drivers)
		nanosleep(&(struct timespec){ .tv_nsec = 100 * MICROSECOND }, NULL);
	if (wait_fd >= 0)
		loop_unwatch(wait_fd);
	wait_fd = -1;
	lock(&pump_loading);
	if (loaded)
		fabric_shut_down();
	unlock(&pump_loading);
	loaded = false;
}

void pump_forget(void)
{
	fabric_forget();
	pump_links = sleepers = drivers = 0;
	wait_fd = -1;
	loaded = false;
	timer.slot = 0;
	job.posted = false;
}
