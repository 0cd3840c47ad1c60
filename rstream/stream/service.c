#include "rstream/stream/service.h"

#include <errno.h>
#include <link.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/prctl.h>

#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/base/sys.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/bell.h"
#include "rstream/stream/counters.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/local.h"
#include "rstream/stream/offer.h"
#include "rstream/stream/patrol.h"
#include "rstream/stream/pump.h"
#include "rstream/stream/rows.h"
#include "rstream/stream/seek.h"

enum { STACK_SIZE = 256 << 10 };

static const uint64_t SETTLE_PATIENCE = 250 * MILLISECOND;

static void on_nudge(struct job *job);
static void settle_closed(struct job *job);
static void on_kin(struct source *source, uint32_t events);

static struct {
	struct lock lock; /* over starting and ending */
	pthread_t thread;
	bool joinable, resident;
	_Atomic bool bias_wanted;
	_Atomic int thread_id;
	_Atomic bool open; /* its descriptors exist, even while the thread is parked */
	_Atomic bool parking, abandoning;
	_Atomic uint32_t running, settled; /* futexes */
	_Atomic unsigned users; /* enrolled streams, and threads about to enrol one */
	_Atomic unsigned suspensions;
	_Atomic enum reason stop_reason, ban;
	struct stream *streams;
	int kin_fd;
} service;

static struct job nudge = { .run = on_nudge }, settling = { .run = settle_closed };
static struct source kin_source = { on_kin };

bool service_has_run(void)
{
	return service.thread_id || service.open;
}

bool service_is_running(void)
{
	return load_relaxed(&service.open);
}

static THREAD_LOCAL bool is_service_thread;

bool service_is_this_thread(void)
{
	return is_service_thread;
}

bool service_is_stopping(void)
{
	return service.suspensions;
}

static void list(struct stream *stream)
{
	stream->next = service.streams;
	stream->back = &service.streams;
	if (stream->next)
		stream->next->back = &stream->next;
	service.streams = stream;
}

static void withdraw(struct stream *stream)
{
	*stream->back = stream->next;
	if (stream->next)
		stream->next->back = stream->back;
	stream->back = NULL;
	stream->enrolled = false;
	if (stream_is_engaged(stream))
		loop_unwatch(stream->fd);
	service.users--;
}

static bool needs_service(const struct stream *stream)
{
	return stream->phase == PHASE_SEEKING ||
	       (stream_is_engaged(stream) &&
		(stream->attachment.channel || !service_is_stopping() || !epoch_is_settled(&stream->epoch)));
}

static void stop_stream(struct stream *stream)
{
	stream_hand_back(stream, service.stop_reason, URGENCY_QUIET);
	if (service.abandoning && needs_service(stream))
		stream_stop_waiting(stream,
				    (struct epoch_event){ .kind = EVENT_ABANDON, .reason = service.stop_reason });
}

static void attend(struct stream *stream)
{
	lock(&stream->lock);
	uint64_t now = clock_now(), due = NEVER;

	if (!stream->enrolled) {
		unlock(&stream->lock);
		return;
	}
	if (!stream->back)
		list(stream);
	if (service_is_stopping())
		stop_stream(stream);
	if (stream_is_engaged(stream))
		due = patrol_attend(stream, now);
	if (stream->phase == PHASE_SEEKING)
		due = seek_attend(stream, now);
	if (stream->phase != PHASE_SEEKING)
		seek_end(stream);
	/* A posted job still points here, and will come by again. */
	if (!needs_service(stream) && !stream->job.posted) {
		withdraw(stream);
		due = NEVER;
	}
	loop_schedule(&stream->timer, due);
	stream_unlock(stream);
}

static void on_stream_job(struct job *job)
{
	attend(container_of(job, struct stream, job));
}

static void on_stream_timer(struct timer *timer)
{
	struct stream *stream = container_of(timer, struct stream, timer);

	lock(&stream->lock);
	uint64_t due = patrol_glance(stream, clock_now());

	unlock(&stream->lock);
	if (due)
		loop_schedule(timer, due);
	else
		attend(stream);
}

static void on_anchor(struct source *source, uint32_t events)
{
	struct stream *stream = container_of(source, struct stream, source);

	lock(&stream->lock);
	if (stream_is_engaged(stream))
		patrol_anchor(stream, events);
	stream_unlock(stream);
}

void service_enroll(struct stream *stream)
{
	if (!stream->enrolled) {
		stream->job.run = on_stream_job;
		stream->timer.fire = on_stream_timer;
		stream->source.ready = on_anchor;
		stream->enrolled = true;
		service.users++;
	}
	stream_post(stream);
}

void service_want_bias(struct stream *stream)
{
	service.bias_wanted = true;
	if (stream->enrolled)
		loop_post(&nudge);
}

static void attend_all(void)
{
	for (struct stream *stream = service.streams, *next; stream; stream = next) {
		next = stream->next;
		attend(stream);
	}
}

static void on_nudge(struct job *job)
{
	(void)job;
	if (service.bias_wanted)
		lock_allow_bias();
	if (!service_is_stopping())
		return;
	attend_all();
	channel_retire_all(service.abandoning);
}

/* A relative has begun to use a socket that it shares with us. */
static void on_kin(struct source *source, uint32_t events)
{
	char byte;

	(void)source, (void)events;
	for (int i = 0; i < 64 && sys(read, service.kin_fd, &byte, 1) >= 0; i++)
		continue;
	for (struct stream *stream = service.streams; stream; stream = stream->next) {
		lock(&stream->lock);
		if (kin_is_contested(&stream->kin))
			stream_post(stream);
		unlock(&stream->lock);
	}
}

static void close_down(void)
{
	pump_shut_down();
	waiters_close_descriptors();
	local_close();
	hidden_close(&service.kin_fd);
	loop_close();
	counters_forget();
	service.open = service.abandoning = false;
}

static bool has_work(void)
{
	return service.users || !channel_none_left() || (service.resident && !service_is_stopping());
}

/* Returns with the service's lock, and whether the work is done. */
static bool serve(void)
{
	is_service_thread = true;
	for (;;) {
		loop_turn();
		if ((service.users || !channel_none_left()) && !service.parking)
			continue;
		lock(&service.lock);
		if (!has_work() || service.parking)
			break;
		unlock(&service.lock);
	}
	is_service_thread = false;
	return !has_work();
}

static void finish(void)
{
	close_down();
	/* Only now, or a thread that still saw the service run could leave something behind for it. */
	owner_service_ended();
}

static void *run(void *unused)
{
	guard_enter();
	service.thread_id = sys(gettid);
	sys(prctl, PR_SET_NAME, "fabsock");
	if (serve())
		finish();
	service.running = service.parking = false;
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
		sys(nanosleep, &(struct timespec){ .tv_nsec = 20 * MICROSECOND }, NULL);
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

static bool open_descriptors(void)
{
	service.kin_fd = -1;
	if (loop_open())
		return false;
	service.kin_fd = kin_listen();
	service.open = !local_open() && !loop_watch(service.kin_fd, EPOLLIN, &kin_source);
	if (!service.open)
		close_down();
	return service.open;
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
	if (!open_descriptors())
		return REASON_DESCRIPTORS;
	if (start_thread())
		return REASON_NONE;
	close_down();
	return REASON_NO_THREAD;
}

enum reason service_acquire(void)
{
	if (!guard_in_handler())
		owner_service_wanted();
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
		loop_post(&nudge);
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
		loop_post(&nudge);
	}
	unlock(&service.lock);
}

/* With the service's lock, and no thread to be had: this one gives up what the parked one has left. */
static void abandon_here(void)
{
	service.abandoning = service.running = true;
	service.suspensions++;
	loop_post(&nudge);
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
		await_thread(NEVER);
	}
	/* A handler that ends the process may have interrupted malloc, which joining needs. */
	if (mode == STOP_OR_STAY && guard_in_handler())
		return true;
	lock(&service.lock);
	if (!service.running)
		join();
	if (mode == STOP_OR_ABANDON && service.open && !service.running)
		abandon_here();
	unlock(&service.lock);
	return true;
}

static void settle_closed(struct job *job)
{
	(void)job;
	for (struct stream *stream = service.streams; stream; stream = stream->next) {
		lock(&stream->lock);
		if (stream->closed && stream_is_engaged(stream))
			stream_stop_waiting(stream, (struct epoch_event){ .kind = EVENT_EXIT, .heirs = true });
		unlock(&stream->lock);
	}
	service.settled = true;
	sys(futex, &service.settled, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

void service_settle_closed(void)
{
	struct timespec patience = clock_timespec(SETTLE_PATIENCE);

	lock(&service.lock);
	service.settled = !service.running;
	if (service.running)
		loop_post(&settling);
	unlock(&service.lock);
	sys(futex, &service.settled, FUTEX_WAIT_PRIVATE, false, &patience);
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
	if (service.suspensions && --service.suspensions == 0 && !service.running) {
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

void service_forget(void)
{
	bool ran = service_has_run();

	service = (typeof(service)){ .ban = service.ban };
	lock_forget_bias();
	rows_forget();
	waiters_forget();
	if (!ran)
		return;
	nudge.posted = settling.posted = false;
	counters_forget();
	loop_forget();
	local_forget();
	channel_forget_all();
	seek_forget();
	offer_forget();
	pump_forget();
	remote_forget();
	shared_forget();
}
