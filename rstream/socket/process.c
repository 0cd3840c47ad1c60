#include "rstream/socket/process.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/poll.h"
#include "rstream/socket/set.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/release.h"
#include "rstream/stream/rows.h"
#include "rstream/stream/service.h"

/* An exit waits for a peer only to spare it a needless reset, or to leave a relative a whole stream. */
static const uint64_t EXIT_PATIENCE = 250 * MILLISECOND, SHARED_EXIT_PATIENCE = 5 * SECOND;

static pthread_key_t thread_key;
static _Atomic unsigned threads; /* the main one, and those that have made a stream busy */
static _Atomic bool exit_hooked;

static bool is_active(void)
{
	return load_relaxed(&table_open) && !guard.depth;
}

static void for_each_stream(void (*act)(struct stream *, uint64_t), uint64_t argument)
{
	table_for_each(fd, file) {
		struct sock *sock = table_lock_sock(fd);

		if (sock) {
			act(&sock->stream, argument);
			stream_unlock(&sock->stream);
		}
	}
}

void process_escape(int fd, enum reason reason)
{
	if (!table_peek(fd) || !is_active())
		return;
	table_in_vfork_child();
	PROCESS_GUARDED(table_pin(fd, reason));
}

static bool is_inheritable(int fd)
{
	return sys(fcntl, fd, F_GETFD) == 0;
}

static void escape_inheritable(void)
{
	table_for_each(fd, file)
		if (is_inheritable(fd))
			table_pin(fd, REASON_EXEC);
}

void process_escape_inheritable(void)
{
	if (!is_active() || !table_end)
		return;
	table_in_vfork_child();
	PROCESS_GUARDED(escape_inheritable());
}

static void suspend(enum reason reason, bool vacate)
{
	service_suspend(reason, NEVER);
	if (vacate)
		rows_hide();
}

void process_suspend(enum reason reason, bool vacate)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(suspend(reason, vacate));
}

void process_resume(void)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(service_resume());
}

void process_vacate(void)
{
	process_suspend(REASON_DESCRIPTORS, true);
	process_resume();
}

static void pin(struct stream *stream, uint64_t reason)
{
	stream_pin(stream, reason);
}

void process_abandon_guarded(enum reason reason)
{
	service_forbid(reason);
	service_suspend(reason, NEVER);
	for_each_stream(pin, reason);
	service_resume();
}

void process_abandon(enum reason reason)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(process_abandon_guarded(reason));
}

static void fall_silent(enum reason reason)
{
	process_abandon_guarded(reason);
	/* Destructors that we brought in make system calls, which the filter may punish at exit. */
	if (!service_is_running() && !guard_in_handler())
		fabric_unload();
	log_trace(NULL, "every stream stays on the kernel: %s", reason_words(reason));
	table_open = false;
	table_for_each(fd, file)
		table[fd] = NULL;
	table_end = 0;
	rows_fall_silent();
}

void process_fall_silent(enum reason reason)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(fall_silent(reason));
}

static void begin_exit(struct stream *stream, uint64_t unused)
{
	(void)unused;
	stream_hand_back(stream, REASON_CLOSED, URGENCY_QUIET);
}

static void finish_exit(struct stream *stream, uint64_t began)
{
	if (!stream_await_release(stream, began + (stream->kin.cell ? SHARED_EXIT_PATIENCE : EXIT_PATIENCE)) ||
	    (stream_is_engaged(stream) && stream->kin.cell)) {
		stream->epoch.closing = true;
		release_by_force(stream);
	} else if (stream_is_engaged(stream) && stream->link && link_unread(stream->link)) {
		anchor_reset_on_close(stream->fd);
	}
}

static void settle(void)
{
	uint64_t began = clock_now();

	service_pause(REASON_CLOSED);
	if (service_has_run()) {
		for_each_stream(begin_exit, 0);
		for_each_stream(finish_exit, began);
	}
	service_suspend(REASON_CLOSED, clock_now() + EXIT_PATIENCE);
	service_resume();
	process_leave_relatives();
}

void process_exit(void)
{
	if (is_active() && table_end && !table_in_vfork_child())
		PROCESS_GUARDED(settle());
}

void process_exec(void)
{
	process_escape_inheritable();
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(settle());
}

void process_keep_thread(void)
{
	if (is_active() && table_end && !table_in_vfork_child())
		PROCESS_GUARDED(service_stay());
}

static void claim(struct stream *stream, uint64_t unused)
{
	(void)unused;
	stream_claim(stream);
}

void process_claim_all(void)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(for_each_stream(claim, 0));
}

bool process_is_interrupted(const sigset_t *mask)
{
	uint64_t blocked = 0;

	if (mask)
		memcpy(&blocked, mask, sizeof blocked);
	return (guard.held | guard.masked) & ~blocked;
}

long process_error_of_sleep(long result, const sigset_t *mask)
{
	bool kept_out = result == -EINTR && guard.interrupted && !process_is_interrupted(mask);

	return result < 0 && !kept_out ? result : 0;
}

static void undo_nothing(void *unused)
{
	(void)unused;
}

int process_wait_restartably(struct pollfd *entry)
{
	long call[7] = { SYS_ppoll, (long)entry, 1, (long)&guard.timeout };

	guard_enter();
	ready_sleep(call, NEVER, undo_nothing, NULL);
	bool failed = guard.interrupted == INTERRUPT_FAIL;

	guard_leave();
	return failed ? -EINTR : 0;
}

/* The process ends with its last thread, and the service thread must not be that one. */
static void on_thread_exit(void *unused)
{
	(void)unused;
	if (--threads)
		return;
	if (is_active())
		PROCESS_GUARDED(service_dismiss());
	process_suspend(REASON_CLOSED, false);
	process_resume();
}

static void count_thread(void)
{
	if (!pthread_getspecific(thread_key) && pthread_setspecific(thread_key, &thread_key) == 0)
		threads++;
}

void process_forget_threads(void)
{
	threads = 1;
	pthread_setspecific(thread_key, &thread_key);
}

void owner_service_wanted(void)
{
	count_thread();
	/* Registered this late, it runs before the destructors of whatever the service thread loads. */
	if (!atomic_exchange(&exit_hooked, true) && atexit(process_exit))
		exit_hooked = false;
}

void owner_service_ended(void)
{
	poll_vacate();
}

void engine_start(void)
{
	static _Atomic bool started;
	char error[SETTINGS_ERROR_SIZE];
	int saved = errno;

	if (atomic_exchange(&started, true))
		return;
	libc_resolve_all();
	if (!settings_load(error, sizeof error)) {
		log_alert(NULL, "%s; staying on kernel TCP", error);
	} else if (pthread_key_create(&thread_key, on_thread_exit) == 0 && process_watch_forks()) {
		count_thread();
		table_adopt_process();
		table_open = true;
	}
	errno = saved;
}

__attribute__((destructor)) static void engine_stop(void)
{
	process_exit();
}
