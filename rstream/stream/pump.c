#include "rstream/stream/pump.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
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
static _Atomic bool driven, armed, watched, rung;
static int bell_fd = -1;
static bool loaded;

static void on_change(void *owner)
{
	struct stream *stream = owner;

	lock(&stream->lock);
	if (link_needs_progress(stream->link)) {
		stream->link->ops->refresh_rx(stream->link);
		if (stream->link->state != LINK_UP || stream->route[RX] != ROUTE_LINK ||
		    stream->route[TX] != ROUTE_LINK)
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

/* Left armed, this thread would be woken for each message, only to find that a caller has taken it. */
static void disarm(void)
{
	if (!armed)
		return;
	loop_rewatch(wait_fd, EPOLLONESHOT, &source);
	armed = false;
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
			disarm();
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
		if (bell_fd < 0)
			bell_fd = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
		if (bell_fd < 0 || loop_watch(fabric_wait_fd(), EPOLLIN | EPOLLONESHOT, &source))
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
	if (!load_relaxed(&driven) && !atomic_exchange(&driven, true) && armed && !sleepers)
		loop_post(&job);
	fabric_progress(on_change, false);
	drivers--;
}

enum pump_duty pump_before_sleep(void)
{
	if (likely(!load_relaxed(&pump_links)) || !enter())
		return PUMP_NOBODY;
	sleepers++;
	driven = false;
	if (fabric_may_sleep() == NEVER)
		arm();
	else
		loop_post(&job);
	drivers--;
	return PUMP_SERVICE;
}

bool pump_claim_watch(struct pollfd *fabric)
{
	if (likely(!load_relaxed(&pump_links)) || watched || !enter())
		return false;

	bool claimed = fabric_may_sleep() == NEVER && !atomic_exchange(&watched, true);

	*fabric = (struct pollfd){ .fd = wait_fd, .events = POLLIN };
	drivers--;
	return claimed;
}

/* The watcher's own link keeps the bell open now, and its count among the drivers does until it wakes. */
enum pump_duty pump_lend_bell(struct pollfd *bell)
{
	drivers++;
	*bell = (struct pollfd){ .fd = bell_fd, .events = POLLIN };
	return PUMP_WATCHER_WITH_BELL;
}

void pump_ring(void)
{
	rung = sys(write, bell_fd, &(uint64_t){ 1 }, sizeof(uint64_t)) > 0;
}

void pump_after_sleep(enum pump_duty duty)
{
	if (duty == PUMP_WATCHER_WITH_BELL && atomic_exchange(&rung, false))
		sys(read, bell_fd, &(uint64_t){ 0 }, sizeof(uint64_t));
	if (duty == PUMP_SERVICE)
		sleepers--;
	if (duty == PUMP_WATCHER_WITH_BELL)
		drivers--;
	if (duty >= PUMP_WATCHER)
		watched = false;
}

void pump_halt(void)
{
	if (pump_links)
		fabric_halt();
}

void pump_shut_down(void)
{
	while (drivers)
		sys(nanosleep, &(struct timespec){ .tv_nsec = 100 * MICROSECOND }, NULL);
	if (wait_fd >= 0)
		loop_unwatch(wait_fd);
	wait_fd = -1;
	hidden_close(&bell_fd);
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
	wait_fd = bell_fd = -1;
	watched = false;
	loaded = false;
	timer.slot = 0;
	job.posted = false;
}
