#include "rstream/stream/service.h"

#include <errno.h>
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
#include "rstream/stream/epoch.h"
#include "rstream/stream/local.h"
#include "rstream/stream/offer.h"
#include "rstream/stream/patrol.h"
#include "rstream/stream/pump.h"
#include "rstream/stream/release.h"
#include "rstream/stream/rows.h"
#include "rstream/stream/seek.h"

static void on_nudge(struct job *job);
static void on_deadline(struct timer *timer);
static void on_kin(struct source *source, uint32_t events);

static struct {
	struct lock lock; /* over starting and ending */
	pthread_t thread;
	bool joinable, resident;
	_Atomic bool bias_wanted;
	_Atomic int thread_id;
	_Atomic uint32_t running; /* a futex */
	_Atomic unsigned users; /* enrolled streams, and threads about to enrol one */
	_Atomic unsigned suspensions;
	_Atomic enum reason stop_reason, ban;
	_Atomic uint64_t stop_deadline;
	struct stream *streams;
	int kin_fd;
} service;

static struct job nudge = { .run = on_nudge };
static struct timer deadline_timer = { .fire = on_deadline };
static struct source kin_source = { on_kin };

bool service_has_run(void)
{
	return service.thread_id || service.running;
}

bool service_is_running(void)
{
	return load_relaxed(&service.running);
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
		(stream->epoch.channel || !service_is_stopping() || !epoch_is_tx_done(stream)));
}

static void stop_stream(struct stream *stream, uint64_t now)
{
	stream_hand_back(stream, service.stop_reason, URGENCY_QUIET);
	if (stream_is_engaged(stream) && now >= service.stop_deadline) {
		stream->epoch.closing = true;
		release_by_force(stream);
	}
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
		stop_stream(stream, now);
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
	channel_retire_all();
	loop_schedule(&deadline_timer, service.stop_deadline);
}

static void on_deadline(struct timer *timer)
{
	(void)timer;
	attend_all();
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
}

static bool has_work(void)
{
	return service.users || !channel_none_left() || (service.resident && !service_is_stopping());
}

static void *run(void *unused)
{
	guard_enter();
	service.thread_id = sys(gettid);
	sys(prctl, PR_SET_NAME, "fabsock");
	for (;;) {
		loop_turn();
		if (service.users || !channel_none_left())
			continue;
		lock(&service.lock);
		if (!has_work())
			break;
		unlock(&service.lock);
	}
	close_down();
	service.running = false;
	/* Only now, or a thread that still saw the service run could leave something behind for it. */
	owner_service_ended();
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

static enum reason start(void)
{
	sigset_t all, before;

	/* pthread_create may wait for a lock that the interrupted code holds. */
	if (guard_in_handler())
		return REASON_UPGRADING;
	join();
	service.kin_fd = -1;
	if (loop_open())
		return REASON_DESCRIPTORS;
	service.kin_fd = kin_listen();
	if (local_open() || loop_watch(service.kin_fd, EPOLLIN, &kin_source)) {
		close_down();
		return REASON_DESCRIPTORS;
	}
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	service.joinable = pthread_create(&service.thread, NULL, run, NULL) == 0;
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	service.running = service.joinable;
	if (!service.running)
		close_down();
	return service.running ? REASON_NONE : REASON_NO_THREAD;
}

enum reason service_acquire(void)
{
	if (!guard_in_handler())
		owner_service_wanted();
	lock(&service.lock);
	enum reason why = service.ban
				  ?: service.suspensions ? service.stop_reason
			     : service.running		 ? REASON_NONE
							 : start();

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

void service_suspend(enum reason reason, uint64_t deadline)
{
	service_pause(reason);
	lock(&service.lock);
	service.stop_deadline = least(deadline, service.stop_deadline);
	if (service.running)
		loop_post(&nudge);
	unlock(&service.lock);

	/* A handler that ends the process may have interrupted malloc, which closing libfabric and joining both need.
	 */
	uint64_t give_up = deadline != NEVER && guard_in_handler() ? deadline + SECOND : NEVER;

	for (uint64_t left; service.running && (left = least(clock_left(give_up), SECOND));) {
		struct timespec timeout = clock_timespec(left);

		sys(futex, &service.running, FUTEX_WAIT_PRIVATE, true, &timeout);
	}
	if (give_up != NEVER)
		return;
	lock(&service.lock);
	join();
	unlock(&service.lock);
}

void service_pause(enum reason reason)
{
	lock(&service.lock);
	service.stop_reason = reason;
	if (service.suspensions++ == 0)
		service.stop_deadline = NEVER;
	unlock(&service.lock);
}

void service_resume(void)
{
	lock(&service.lock);
	/* A child of daemon() inherits the duty to resume, but no suspension. */
	if (service.suspensions && --service.suspensions == 0 && service.resident && !service.ban)
		start();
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
	nudge.posted = false;
	deadline_timer.slot = 0;
	loop_forget();
	local_forget();
	channel_forget_all();
	seek_forget();
	offer_forget();
	pump_forget();
	remote_forget();
	shared_forget();
}
