#include "rstream/wait/service.h"

#include <link.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/prctl.h>

#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/shared.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/peer/discovery.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/local.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/waiter.h"

enum { STACK_SIZE = 256 << 10 };

static void on_nudge(struct job *job);

static struct {
	struct lock lock; /* over starting and ending */
	struct job nudge;
	pthread_t thread;
	bool joinable, resident;
	bool retiring; /* one of the suspensions ends with the thread */
	uint64_t retire_by;
	_Atomic bool bias_wanted;
	_Atomic int thread_id;
	_Atomic bool open; /* its descriptors exist, even while the thread is parked */
	_Atomic bool parking, abandoning;
	_Atomic uint32_t running; /* a futex */
	_Atomic unsigned users; /* those that have acquired it */
	_Atomic unsigned suspensions;
	_Atomic enum reason stop_reason, ban;
} service = { .lock = LOCK_OF(RANK_SERVICE), .nudge.run = on_nudge };

const struct service_client *service_client;

bool service_has_run(void)
{
	return service.thread_id || service.open;
}

bool service_is_running(void)
{
	return load_relaxed(&service.open);
}

bool service_is_stopping(void)
{
	return service.suspensions;
}

enum reason service_stop_reason(void)
{
	return service.stop_reason;
}

bool service_is_abandoning(void)
{
	return service.abandoning;
}

void service_hold(void)
{
	service.users++;
}

void service_drop(void)
{
	service.users--;
}

void service_want_bias(void)
{
	service.bias_wanted = true;
	loop_post(&service.nudge);
}

static void on_nudge(struct job *job)
{
	(void)job;
	if (service.bias_wanted)
		lock_allow_bias();
	if (!service_is_stopping())
		return;
	service_client->stop();
	peer_retire_all(service.abandoning);
}

static void close_down(void)
{
	progress_shut_down();
	waiters_close_descriptors();
	local_close();
	loop_close();
	service_client->close();
	peer_keep_all();
	service.open = service.abandoning = false;
}

static void finish(void)
{
	close_down();
	/* Only now, or a thread that still saw the service run could leave something behind for it. */
	service_client->ended();
}

static bool has_peers(void)
{
	return !peer_none_left() || transport_is_in_use();
}

static bool has_work(void)
{
	return service.users || has_peers() || (service.resident && !service_is_stopping());
}

/* Returns with the service's lock, and whether the work is done. */
static bool serve(void)
{
	for (;;) {
		loop_turn();
		if ((service.users || has_peers()) && !service.parking)
			continue;
		lock(&service.lock);
		if (!has_work() || service.parking)
			break;
		unlock(&service.lock);
	}
	return !has_work();
}

static void *run(void *unused)
{
	guard_enter();
	service.thread_id = sys(gettid);
	sys(prctl, PR_SET_NAME, "fabsock");
	if (serve())
		finish();
	service.suspensions -= service.retiring;
	service.retiring = false;
	service.retire_by = 0;
	service.parking = false;
	service.running = false;
	unlock(&service.lock);
	sys(futex, &service.running, FUTEX_WAKE_PRIVATE, INT32_MAX);
	return unused;
}

static void join(void)
{
	int cancellation;

	if (!service.joinable)
		return;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	pthread_join(service.thread, NULL);
	pthread_setcancelstate(cancellation, NULL);
	service.joinable = false;
	/* The kernel counts a joined thread a moment longer, which is enough to fail unshare. */
	for (long process = sys(getpid), tries = 0; tries < 10000 && !sys(tgkill, process, service.thread_id, 0);
	     tries++)
		sys_sleep(20 * MICROSECOND);
}

static int add_thread_locals(struct dl_phdr_info *object, size_t size, void *sum)
{
	(void)size;
	for (int i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_phdr[i].p_type == PT_TLS)
			*(size_t *)sum += object->dlpi_phdr[i].p_memsz + object->dlpi_phdr[i].p_align;
	return 0;
}

static size_t thread_local_size(void)
{
	size_t sum = 0;

	dl_iterate_phdr(add_thread_locals, &sum);
	return sum;
}

static enum reason open_descriptors(void)
{
	int error = loop_open();

	if (error)
		return reason_of_refusal(error);
	error = local_open();
	service.open = !error && service_client->open();
	if (service.open)
		return REASON_NONE;
	close_down();
	return error ? reason_of_refusal(error) : REASON_DESCRIPTORS;
}

/* The program's default stack may be tiny, or huge. Its thread-local data lies there too. */
static bool start_thread(void)
{
	pthread_attr_t attributes;
	sigset_t all, before;

	join();
	pthread_attr_init(&attributes);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_attr_setstacksize(&attributes, STACK_SIZE + thread_local_size());
	service.joinable = pthread_create(&service.thread, &attributes, run, NULL) == 0;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	service.running = service.joinable;
	return service.running;
}

static enum reason start(void)
{
	/* pthread_create may wait for a lock that the interrupted code holds. */
	if (guard_in_handler())
		return REASON_UPGRADING;
	if (!space_allow(SPACE_THREAD))
		return REASON_MEMORY;

	enum reason obstacle = open_descriptors();

	if (obstacle)
		return obstacle;
	if (start_thread())
		return REASON_NONE;
	close_down();
	return REASON_NO_THREAD;
}

enum reason service_acquire(void)
{
	if (!guard_in_handler())
		service_client->wanted();
	lock(&service.lock);
	enum reason why = service.ban;

	if (!why && service.suspensions)
		why = service.stop_reason;
	if (!why && !service.open)
		why = start();
	service.users += !why;
	unlock(&service.lock);
	return why;
}

void service_release(void)
{
	lock(&service.lock);
	if (--service.users == 0)
		loop_post(&service.nudge);
	unlock(&service.lock);
}

/* Returns whether the thread has ended. */
static bool await_thread(uint64_t deadline)
{
	for (uint64_t left; service.running && (left = least(clock_left(deadline), SECOND));) {
		struct timespec timeout = clock_timespec(left);

		sys(futex, &service.running, FUTEX_WAIT_PRIVATE, true, &timeout);
	}
	return !service.running;
}

static void set_and_nudge(_Atomic bool *flag)
{
	lock(&service.lock);
	if (service.running) {
		if (flag)
			*flag = true;
		loop_post(&service.nudge);
	}
	unlock(&service.lock);
}

/* With the service's lock, and no thread to be had: this one gives up what the parked one has left. */
static void abandon_here(void)
{
	service.running = true;
	service.abandoning = true;
	service.suspensions++;
	loop_post(&service.nudge);
	unlock(&service.lock);
	serve();
	finish();
	service.suspensions--;
	service.running = false;
	sys(futex, &service.running, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

bool service_suspend(enum reason reason, uint64_t deadline, enum stop_mode mode)
{
	service_pause(reason);
	set_and_nudge(NULL);
	if (!await_thread(deadline)) {
		if (mode == STOP_OR_STAY)
			return false;
		set_and_nudge(mode == STOP_OR_PARK ? &service.parking : &service.abandoning);
		if (!await_thread(mode == STOP_OR_ABANDON_LATER ? deadline + SECOND : NEVER))
			return false;
	}
	/* A handler that ends the process may have interrupted malloc, which joining needs. */
	if (mode == STOP_OR_STAY && guard_in_handler())
		return true;
	lock(&service.lock);
	if (!service.running)
		join();
	if (mode >= STOP_OR_ABANDON && service.open && !service.running)
		abandon_here();
	unlock(&service.lock);
	return true;
}

void service_retire(enum reason reason, uint64_t patience)
{
	lock(&service.lock);
	if (service.running && !service.retiring) {
		service.retiring = true;
		service.stop_reason = reason;
		service.suspensions++;
		loop_post(&service.nudge);
	}
	if (service.retiring && patience && !service.retire_by)
		service.retire_by = clock_now() + patience;

	uint64_t deadline = patience ? service.retire_by : 0;

	unlock(&service.lock);
	await_thread(deadline);
}

void service_pause(enum reason reason)
{
	lock(&service.lock);
	service.stop_reason = reason;
	service.suspensions++;
	unlock(&service.lock);
}

void service_resume(void)
{
	lock(&service.lock);
	/* A child of daemon() inherits the duty to resume, but no suspension. */
	bool last = service.suspensions && --service.suspensions == 0;

	if (last)
		peer_keep_all();
	if (last && !service.running) {
		if (service.open && !start_thread())
			abandon_here();
		else if (!service.open && service.resident && !service.ban)
			start();
	}
	unlock(&service.lock);
}

void service_stay(void)
{
	if (service_acquire())
		return;
	lock(&service.lock);
	service.resident = true;
	unlock(&service.lock);
	service_release();
}

void service_dismiss(void)
{
	lock(&service.lock);
	service.resident = false;
	unlock(&service.lock);
}

void service_forbid(enum reason reason)
{
	service.ban = reason;
}

enum reason service_ban(void)
{
	return service.ban;
}

bool service_post(struct job *job)
{
	lock(&service.lock);
	bool running = service.running;

	if (running)
		loop_post(job);
	unlock(&service.lock);
	return running;
}

void service_forget(void)
{
	bool ran = service_has_run();

	service = (typeof(service)){ .lock = LOCK_OF(RANK_SERVICE), .nudge.run = on_nudge, .ban = service.ban };
	lock_forget_bias();
	waiters_forget();
	fdinfo_forget();
	if (!ran)
		return;
	loop_forget();
	local_forget();
	peer_forget_all();
	discovery_forget();
	transport_forget();
	progress_forget();
	remote_forget();
	shared_forget();
}
