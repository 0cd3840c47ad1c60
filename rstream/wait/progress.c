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
static struct progress {
	struct timer timer;
	struct job job;
	_Atomic int wait_fd;
	int doorbell_fd;
	_Atomic unsigned sleepers, drivers;
	_Atomic bool driven, armed, watched, rung, standing_by;
	bool loaded;
} progress = { .timer.fire = on_timer, .job.run = on_job, .wait_fd = -1, .doorbell_fd = -1 };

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
	if (!atomic_exchange(&progress.armed, true))
		loop_rewatch(progress.wait_fd, EPOLLIN | EPOLLONESHOT, &source);
}

/* Left armed, this thread would be woken for each message, only to find that a caller has taken it. */
static void disarm(void)
{
	if (!progress.armed)
		return;
	loop_rewatch(progress.wait_fd, EPOLLONESHOT, &source);
	progress.armed = false;
}

static bool sleepers_need_service(void)
{
	return progress.sleepers && !progress.watched;
}

static void serve(void)
{
	uint64_t pause = 0;

	if (progress.wait_fd < 0)
		return;
	for (int round = 0; round < ROUNDS && !pause; round++) {
		run_fabric(true);

		bool will_be_driven = atomic_exchange(&progress.driven, false);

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
	progress.standing_by = pause != NEVER;
	loop_schedule(&progress.timer, pause == NEVER ? NEVER : clock_now() + pause);
}

static void on_ready(struct source *unused, uint32_t events)
{
	(void)unused, (void)events;
	progress.armed = false;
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
	loop_post(&progress.job);
}

enum reason progress_prepare(const struct transport *transport, const struct tuple *anchor)
{
	if (!fabric_call_service)
		fabric_call_service = post_job;
	lock(&progress_loading);
	enum reason why = fabric_prepare(transport, anchor) ?: trunk_keys_prepare();

	unlock(&progress_loading);
	progress.loaded = true;
	if (!why && progress.wait_fd < 0) {
		if (progress.doorbell_fd < 0)
			progress.doorbell_fd = HIDDEN(sys(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
		if (progress.doorbell_fd < 0 || !batch_open() ||
		    loop_watch(fabric_wait_fd(), EPOLLIN | EPOLLONESHOT, &source))
			return REASON_DESCRIPTORS;
		progress.wait_fd = fabric_wait_fd();
		progress.armed = true;
	}
	return why;
}

void progress_prepare_trunk(const struct transport *transport, const struct tuple *anchor, bool listens)
{
	lock(&progress_loading);
	fabric_prepare_apart(transport, anchor, listens);
	unlock(&progress_loading);
}

void progress_link_opened(void)
{
	loop_post(&progress.job);
}

/* Keeps the fabric and the loop open for a thread that holds no link itself. */
static bool enter(void)
{
	progress.drivers++;
	if (transport_driven_links)
		return true;
	progress.drivers--;
	return false;
}

void progress_drive(void)
{
	check_none_held_from(RANK_TRUNK_RECEIVING);
	if (!enter())
		return;
	if (!load_relaxed(&progress.driven) && !atomic_exchange(&progress.driven, true) && progress.armed &&
	    !sleepers_need_service())
		loop_post(&progress.job);
	run_fabric(false);
	progress.drivers--;
}

static void call_service(void)
{
	if (fabric_may_sleep() == NEVER)
		arm();
	else
		loop_post(&progress.job);
}

/* A sleeper is counted and then loads `watched`; the watcher clears that and then loads the count. */
enum progress_duty progress_before_sleep(void)
{
	if (likely(!load_relaxed(&transport_driven_links)) || !enter())
		return PROGRESS_NOBODY;
	progress.sleepers++;
	if (!progress.watched)
		call_service();
	progress.drivers--;
	return PROGRESS_SERVICE;
}

bool progress_is_watched(void)
{
	return load_relaxed(&progress.watched);
}

bool progress_claim_watch(struct pollfd *fabric)
{
	if (likely(!load_relaxed(&transport_driven_links)) || progress.watched || !enter())
		return false;

	bool claimed = fabric_may_sleep() == NEVER && !atomic_exchange(&progress.watched, true);

	/* Should this cross another thread's arming, the service thread's timer mends that. */
	if (claimed && progress.standing_by)
		disarm();
	*fabric = (struct pollfd){ .fd = progress.wait_fd, .events = POLLIN };
	progress.drivers--;
	return claimed;
}

/* The watcher's own link keeps the doorbell open now, and its count among the drivers does until it wakes. */
enum progress_duty progress_lend_doorbell(struct pollfd *doorbell)
{
	progress.drivers++;
	*doorbell = (struct pollfd){ .fd = progress.doorbell_fd, .events = POLLIN };
	return PROGRESS_WATCHER_WITH_DOORBELL;
}

void progress_ring(void)
{
	/* The watcher itself is awake. */
	if (is_watcher)
		return;
	progress.rung = sys(write, progress.doorbell_fd, &(uint64_t){ 1 }, sizeof(uint64_t)) > 0;
}

void progress_after_sleep(enum progress_duty duty)
{
	if (duty == PROGRESS_WATCHER_WITH_DOORBELL && atomic_exchange(&progress.rung, false))
		sys(read, progress.doorbell_fd, &(uint64_t){ 0 }, sizeof(uint64_t));
	if (duty == PROGRESS_SERVICE)
		progress.sleepers--;
	if (duty == PROGRESS_WATCHER_WITH_DOORBELL)
		progress.drivers--;
	if (duty < PROGRESS_WATCHER)
		return;
	/* One that polls drives later, when it no longer counts as asleep, unless others depend on it. */
	if (duty == PROGRESS_WATCHER_WITH_DOORBELL || progress.sleepers) {
		is_watcher = duty == PROGRESS_WATCHER_WITH_DOORBELL;
		progress_drive();
		is_watcher = false;
	}
	progress.watched = false;
	if (progress.sleepers && enter()) {
		call_service();
		progress.drivers--;
	}
}

void progress_halt(void)
{
	if (transport_driven_links)
		fabric_halt();
}

void progress_shut_down(void)
{
	while (progress.drivers)
		sys_sleep(100 * MICROSECOND);
	if (progress.wait_fd >= 0)
		loop_unwatch(progress.wait_fd);
	progress.wait_fd = -1;
	hidden_close(&progress.doorbell_fd);
	batch_close();
	lock(&progress_loading);
	if (progress.loaded)
		fabric_shut_down();
	unlock(&progress_loading);
	progress.loaded = false;
}

void progress_forget(void)
{
	progress = (struct progress){ .timer.fire = on_timer, .job.run = on_job, .wait_fd = -1, .doorbell_fd = -1 };
	spin_crowd = (struct crowd){ 0 };
	batch_forget();
}
