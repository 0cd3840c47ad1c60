#include "rstream/wait/progress.h"

#include <linux/futex.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/loop.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/spin.h"

enum { ROUNDS = 16, WAKE_BATCH = 128 };

static const uint64_t STANDBY = 2 * MILLISECOND;

static void on_ready(struct source *source, uint32_t events);
static void on_timer(struct timer *timer);
static void on_job(struct job *job);

struct lock progress_loading = LOCK_OF(RANK_LOADING);
static struct source source = { on_ready };
static struct timer timer = { .fire = on_timer };
static struct job job = { .run = on_job };
static _Atomic int wait_fd = -1;
static _Atomic unsigned sleepers, drivers;
static _Atomic bool driven, armed, watched, rung, standing_by;
static int doorbell_fd = -1;
static bool loaded;

/* A thread that is woken may take the core at once, so it is not woken while its waker holds the locks that it needs.
 */
struct wakes {
	unsigned count;
	_Atomic uint32_t *futexes[WAKE_BATCH];
};

static THREAD_LOCAL struct wakes *held_back;
static THREAD_LOCAL bool is_watcher;

static void wake_now(_Atomic uint32_t *futex)
{
	sys(futex, futex, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

void progress_wake(_Atomic uint32_t *futex)
{
	if (held_back && held_back->count < WAKE_BATCH)
		held_back->futexes[held_back->count++] = futex;
	else
		wake_now(futex);
}

static void run_fabric(bool connections)
{
	struct wakes wakes;

	wakes.count = 0;
	held_back = &wakes;
	fabric_progress(connections);
	held_back = NULL;
	for (unsigned i = 0; i < wakes.count; i++)
		wake_now(wakes.futexes[i]);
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

static bool sleepers_need_service(void)
{
	return sleepers && !watched;
}

static void serve(void)
{
	uint64_t pause = 0;

	if (wait_fd < 0)
		return;
	for (int round = 0; round < ROUNDS && !pause; round++) {
		run_fabric(true);

		bool will_be_driven = atomic_exchange(&driven, false);

		will_be_driven |= batch_was_busy();
		/* A caller that counts itself asleep after this load finds the descriptor unarmed, and arms it. */
		if (will_be_driven && !sleepers_need_service()) {
			disarm();
			pause = STANDBY;
		} else {
			pause = fabric_may_sleep();
			if (pause)
				arm();
		}
	}
	standing_by = pause != NEVER;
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

static void post_job(void)
{
	loop_post(&job);
}

enum reason progress_prepare(const struct transport *transport, const struct tuple *anchor)
{
	if (!fabric_call_service)
		fabric_call_service = post_job;
	lock(&progress_loading);
	enum reason why = fabric_prepare(transport, anchor) ?: trunk_keys_prepare();

	unlock(&progress_loading);
	loaded = true;
	if (!why && wait_fd < 0) {
		if (doorbell_fd < 0)
			doorbell_fd = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
		if (doorbell_fd < 0 || !batch_open() || loop_watch(fabric_wait_fd(), EPOLLIN | EPOLLONESHOT, &source))
			return REASON_DESCRIPTORS;
		wait_fd = fabric_wait_fd();
		armed = true;
	}
	return why;
}

void progress_link_opened(void)
{
	loop_post(&job);
}

/* Keeps the fabric and the loop open for a thread that holds no link itself. */
static bool enter(void)
{
	drivers++;
	if (transport_driven_links)
		return true;
	drivers--;
	return false;
}

void progress_drive(void)
{
	check_none_held_from(RANK_TRUNK_RECEIVING);
	if (!enter())
		return;
	if (!load_relaxed(&driven) && !atomic_exchange(&driven, true) && armed && !sleepers_need_service())
		loop_post(&job);
	run_fabric(false);
	drivers--;
}

static void call_service(void)
{
	if (fabric_may_sleep() == NEVER)
		arm();
	else
		loop_post(&job);
}

/* A sleeper is counted and then loads `watched`; the watcher clears that and then loads the count. */
enum progress_duty progress_before_sleep(void)
{
	if (likely(!load_relaxed(&transport_driven_links)) || !enter())
		return PROGRESS_NOBODY;
	sleepers++;
	if (!watched)
		call_service();
	drivers--;
	return PROGRESS_SERVICE;
}

bool progress_is_watched(void)
{
	return load_relaxed(&watched);
}

bool progress_claim_watch(struct pollfd *fabric)
{
	if (likely(!load_relaxed(&transport_driven_links)) || watched || !enter())
		return false;

	bool claimed = fabric_may_sleep() == NEVER && !atomic_exchange(&watched, true);

	/* Should this cross another thread's arming, the service thread's timer mends that. */
	if (claimed && standing_by)
		disarm();
	*fabric = (struct pollfd){ .fd = wait_fd, .events = POLLIN };
	drivers--;
	return claimed;
}

/* The watcher's own link keeps the doorbell open now, and its count among the drivers does until it wakes. */
enum progress_duty progress_lend_doorbell(struct pollfd *doorbell)
{
	drivers++;
	*doorbell = (struct pollfd){ .fd = doorbell_fd, .events = POLLIN };
	return PROGRESS_WATCHER_WITH_DOORBELL;
}

void progress_ring(void)
{
	/* The watcher itself is awake. */
	if (is_watcher)
		return;
	rung = sys(write, doorbell_fd, &(uint64_t){ 1 }, sizeof(uint64_t)) > 0;
}

void progress_after_sleep(enum progress_duty duty)
{
	if (duty == PROGRESS_WATCHER_WITH_DOORBELL && atomic_exchange(&rung, false))
		sys(read, doorbell_fd, &(uint64_t){ 0 }, sizeof(uint64_t));
	if (duty == PROGRESS_SERVICE)
		sleepers--;
	if (duty == PROGRESS_WATCHER_WITH_DOORBELL)
		drivers--;
	if (duty < PROGRESS_WATCHER)
		return;
	/* One that polls drives later, when it no longer counts as asleep, unless others depend on it. */
	if (duty == PROGRESS_WATCHER_WITH_DOORBELL || sleepers) {
		is_watcher = duty == PROGRESS_WATCHER_WITH_DOORBELL;
		progress_drive();
		is_watcher = false;
	}
	watched = false;
	if (sleepers && enter()) {
		call_service();
		drivers--;
	}
}

void progress_halt(void)
{
	if (transport_driven_links)
		fabric_halt();
}

void progress_shut_down(void)
{
	while (drivers)
		sys_sleep(100 * MICROSECOND);
	if (wait_fd >= 0)
		loop_unwatch(wait_fd);
	wait_fd = -1;
	hidden_close(&doorbell_fd);
	batch_close();
	lock(&progress_loading);
	if (loaded)
		fabric_shut_down();
	unlock(&progress_loading);
	loaded = false;
}

void progress_forget(void)
{
	batch_forget();
	spin_crowd = (struct crowd){ 0 };
	sleepers = drivers = 0;
	wait_fd = doorbell_fd = -1;
	watched = standing_by = false;
	loaded = false;
	timer.slot = 0;
	job.posted = false;
}
