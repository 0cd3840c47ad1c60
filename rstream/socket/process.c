#include "rstream/socket/process.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/crypto.h"
#include "rstream/base/fault.h"
#include "rstream/base/linker.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/fabric/opener.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/peer.h"
#include "rstream/peer/remote/keyring.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/poll.h"
#include "rstream/stream/actions.h"
#include "rstream/stream/enrolment.h"
#include "rstream/stream/ledger.h"
#include "rstream/stream/status_table.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/service.h"

/* An exit waits for a peer only to spare it a needless reset, or to leave a relative a whole stream. */
static const uint64_t EXIT_PATIENCE = 50 * MILLISECOND, SHARED_EXIT_PATIENCE = SECOND;

enum reason (*process_find_obstacle)(void);

static const uint64_t VACATE_PATIENCE = 500 * MILLISECOND;

static pthread_key_t thread_key;
static _Atomic unsigned threads; /* the main one, and those that have made a stream busy */
static _Atomic bool exit_hooked;
static THREAD_LOCAL bool in_exec;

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
	PROCESS_GUARDED(files_pin(fd, reason));
}

static void suspend(enum reason reason, bool vacate)
{
	service_suspend(reason, clock_now() + (vacate ? SHARED_EXIT_PATIENCE : OVERDUE_AFTER),
			vacate ? STOP_OR_ABANDON : STOP_OR_PARK);
	if (vacate) {
		status_table_hide();
		fdinfo_give_up();
	}
}

void process_suspend(enum reason reason, bool vacate)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(suspend(reason, vacate));
}

static void force(struct stream *stream, uint64_t reason)
{
	stream_hand_back(stream, reason, URGENCY_FORCED);
}

static void await_release(struct stream *stream, uint64_t deadline)
{
	stream_await_release(stream, deadline);
}

static void bequeath(void)
{
	service_pause(REASON_SHARED);
	if (service_has_run()) {
		for_each_stream(force, REASON_SHARED);
		for_each_stream(await_release, NEVER);
	}
	service_suspend(REASON_SHARED, clock_now() + OVERDUE_AFTER / 2, STOP_OR_ABANDON);
	service_resume();
}

void process_bequeath(void)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(bequeath());
}

static void take_back(struct stream *stream, uint64_t unused)
{
	bool only_for_exec = !stream->policy.forced_before_exec && !stream->share.cell;

	(void)unused;
	if (!stream_is_engaged(stream))
		return;
	stream_claim(stream);
	stream->timers.forced_since = 0;
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_EXEC_FAILED, .flag = only_for_exec });
}

static void resume(void)
{
	if (in_exec && service_has_run())
		for_each_stream(take_back, 0);
	in_exec = false;
	service_resume();
}

void process_resume(void)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(resume());
}

static void vacate(bool urgently)
{
	status_table_hide();
	fdinfo_give_up();
	service_retire(REASON_DESCRIPTORS, urgently ? VACATE_PATIENCE : 0);
}

void process_vacate(bool urgently)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(vacate(urgently));
}

static void pin(struct stream *stream, uint64_t reason)
{
	stream_pin(stream, reason);
}

void process_abandon_guarded(enum reason reason)
{
	service_forbid(reason);
	service_suspend(reason, clock_now() + SHARED_EXIT_PATIENCE, STOP_OR_ABANDON);
	for_each_stream(pin, reason);
	service_resume();
}

void process_abandon(enum reason reason)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(process_abandon_guarded(reason));
}

static void begin_pin(struct stream *stream, uint64_t reason)
{
	stream_begin_pin(stream, reason);
}

/* A service thread that is loading a library cannot end before the caller goes on, so it stays suspended. */
static void abandon_amid_loading(enum reason reason)
{
	service_forbid(reason);
	for_each_stream(begin_pin, reason);

	bool stopped = service_suspend(reason, clock_now() + SHARED_EXIT_PATIENCE, STOP_OR_ABANDON_LATER);

	for_each_stream(await_release, NEVER);
	if (stopped)
		service_resume();
}

bool process_abandon_amid_loading(enum reason reason)
{
	if (!is_active() || table_in_vfork_child())
		return false;
	PROCESS_GUARDED(abandon_amid_loading(reason));
	return true;
}

static void fall_silent(enum reason reason)
{
	process_abandon_guarded(reason);
	/* Destructors that we brought in make system calls, which the filter may punish at exit. */
	if (!service_is_running() && !guard_in_handler())
		fabric_unload();
	keyring_wipe();
	fdinfo_give_up();
	log_trace(NULL, "every stream stays on the kernel: %s", reason_words(reason));
	fault_stop();
	table_open = false;
	table_for_each(fd, file)
		table[fd] = NULL;
	table_end = 0;
	status_table_fall_silent();
}

void process_fall_silent(enum reason reason)
{
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(fall_silent(reason));
}

/* Whether another process, or the next program, may read the socket when this one is gone. */
static bool has_heirs(const struct stream *stream)
{
	return stream->share.cell || stream->epoch.urgency == URGENCY_FORCED;
}

static void begin_exit(struct stream *stream, uint64_t unused)
{
	(void)unused;
	stream_hand_back(stream, REASON_CLOSED, URGENCY_QUIET);
}

static void await_exit(struct stream *stream, uint64_t began)
{
	if (stream_is_engaged(stream))
		stream_await_release(stream, began + (has_heirs(stream) ? SHARED_EXIT_PATIENCE : EXIT_PATIENCE));
	stream_await_own_part(stream, began + SHARED_EXIT_PATIENCE);
}

/* A relative that may never turn up is not worth a reset now: it finds the mark of hazard, and resets then. */
static bool must_leave_anchor_exact(struct stream *stream)
{
	struct peer *peer = stream->attachment.peer;

	if (stream->epoch.urgency == URGENCY_FORCED)
		return true;
	return stream->share.cell && (stream->epoch.shared_offsets || (peer && peer_will_hear(peer)));
}

static void finish_exit(struct stream *stream, uint64_t unused)
{
	(void)unused;
	if (stream_is_engaged(stream))
		stream_stop_waiting(
			stream, (struct epoch_event){ .kind = EVENT_EXIT, .heirs = must_leave_anchor_exact(stream) });
}

/* Streams that a silent peer keeps engaged stay so: other threads may still use them, and an exec may fail. */
static bool settle(void)
{
	uint64_t began = clock_now();

	service_pause(REASON_CLOSED);
	if (service_has_run()) {
		for_each_stream(begin_exit, 0);
		for_each_stream(await_exit, began);
	}

	/* Streams that the program has closed, and messages that are queued, are the service thread's to finish. */
	bool stopped = service_suspend(REASON_CLOSED, clock_now() + EXIT_PATIENCE, STOP_OR_STAY);

	service_resume();
	if (service_has_run())
		for_each_stream(finish_exit, 0);
	if (!stopped)
		enrolment_settle_closed();
	process_leave_relatives();
	return stopped;
}

static void leave_for_good(void)
{
	ledger_end_with_process();
	if (!settle())
		progress_halt();
}

void process_exit(void)
{
	if (is_active() && table_end && !table_in_vfork_child())
		PROCESS_GUARDED(leave_for_good());
}

static void mark_for_exec(struct stream *stream, uint64_t unused)
{
	(void)unused;
	stream->policy.forced_before_exec = stream_is_engaged(stream) && stream->epoch.urgency == URGENCY_FORCED;
}

void process_exec(struct borrower *successor)
{
	bool own = is_active() && !table_in_vfork_child();

	if (own && service_has_run())
		PROCESS_GUARDED(for_each_stream(mark_for_exec, 0));
	lending_before_exec(successor);
	if (!own)
		return;
	in_exec = true;
	PROCESS_GUARDED(settle());
}

void process_exec_failed(struct borrower *successor)
{
	lending_cancel(successor);
	process_resume();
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
	sleep_in_call(call, NEVER, undo_nothing, NULL);
	bool failed = guard.interrupted == INTERRUPT_FAIL;

	guard_leave();
	return failed ? -EINTR : 0;
}

static void end_service_thread(void)
{
	service_suspend(REASON_CLOSED, clock_now() + SHARED_EXIT_PATIENCE, STOP_OR_ABANDON);
	service_resume();
}

/* The process ends with its last thread, and the service thread must not be that one. */
static void on_thread_exit(void *unused)
{
	(void)unused;
	if (--threads)
		return;
	if (is_active())
		PROCESS_GUARDED(service_dismiss());
	if (is_active() && !table_in_vfork_child())
		PROCESS_GUARDED(end_service_thread());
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

static void load_transports(void)
{
	bool needs_sodium = settings.meet[0];

	for (unsigned i = 0; i < settings.transport_count; i++) {
		opener_load_ahead(&settings.transports[i]);
		needs_sodium |= transport_can_leave_host(&settings.transports[i]);
	}
	if (needs_sodium)
		crypto_load();
}

static void on_service_wanted(void)
{
	enum reason obstacle = process_find_obstacle && !service_ban() ? process_find_obstacle() : REASON_NONE;

	if (obstacle)
		service_forbid(obstacle);
	if (!service_ban())
		linker_load_ahead(load_transports);
	count_thread();
	/* Registered this late, it runs before the destructors of whatever the service thread loads. */
	if (!atomic_exchange(&exit_hooked, true) && atexit(process_exit))
		exit_hooked = false;
}

static const struct stream_owner owner = {
	.engage = watches_engage,
	.waits_on_anchor = watches_wait_on_anchor,
	.is_contested = watches_are_contested,
	.disengage = watches_disengage,
	.notify = watches_notify,
	.free = files_free_socket,
	.service_wanted = on_service_wanted,
	.service_ended = poll_vacate,
};

void engine_start(void)
{
	static _Atomic bool started;
	char error[SETTINGS_ERROR_SIZE];
	int saved = errno;

	if (atomic_exchange(&started, true))
		return;
	libc_resolve_all();
	enrolment_start(&owner);
	bool valid = settings_load(error, sizeof error);

	status_table_start(valid ? NULL : error);
	if (settings.warning[0])
		log_alert(NULL, "%s", settings.warning);
	if (!valid) {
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
