/* The end of the process, of its program by exec, and of its last thread. */
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/holders/ledger.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/process.h"
#include "rstream/stream/service_list.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/service.h"

static pthread_key_t thread_key;
static _Atomic unsigned threads; /* the main one, and those that have made a stream busy */

void process_leave_relatives(void)
{
	table_for_each(fd, file) {
		struct sock *sock = as_sock(file);

		if (!share_of(file)->cell)
			continue;
		if (sock)
			sock->stream.kernel_calls |= CALLS_UNCLAIMED;
		else
			container_of(file, struct set, file)->inherited = true;
		share_leave(share_of(file));
	}
}

/* Streams that a silent peer keeps engaged stay so: other threads may still use them, and an exec may fail. */
static bool settle(void)
{
	uint64_t began = clock_now();

	service_pause(REASON_CLOSED);
	if (service_has_run()) {
		for_each_locked_stream(stream)
			stream_hand_back(stream, REASON_CLOSED, URGENCY_QUIET);
		for_each_locked_stream(stream)
			stream_await_exit(stream, began);
	}

	/* Streams that the program has closed, and messages that are queued, are the service thread's to finish. */
	bool stopped = service_suspend(REASON_CLOSED, clock_now() + EXIT_PATIENCE, STOP_OR_STAY);

	service_resume();
	if (service_has_run())
		for_each_locked_stream(stream)
			stream_exit(stream);
	if (!stopped)
		service_list_settle_closed();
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
	if (table_end)
		IF_ACTIVE(leave_for_good());
}

static void mark_for_exec(void)
{
	for_each_locked_stream(stream)
		stream_mark_for_exec(stream);
}

void process_exec(struct borrower *successor)
{
	bool own = table_is_active() && !table_in_vfork_child();

	if (own && service_has_run())
		PROCESS_GUARDED(mark_for_exec());
	lending_before_exec(successor);
	if (own)
		PROCESS_GUARDED(settle());
}

static void resume_after_exec(void)
{
	if (service_has_run())
		for_each_locked_stream(stream)
			stream_exec_failed(stream);
	service_resume();
}

void process_exec_failed(struct borrower *successor)
{
	lending_cancel(successor);
	IF_ACTIVE(resume_after_exec());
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
	if (table_is_active())
		PROCESS_GUARDED(service_dismiss());
	IF_ACTIVE(end_service_thread());
}

bool process_watch_threads(void)
{
	return pthread_key_create(&thread_key, on_thread_exit) == 0;
}

void process_count_thread(void)
{
	if (!pthread_getspecific(thread_key) && pthread_setspecific(thread_key, &thread_key) == 0)
		threads++;
}

void process_forget_threads(void)
{
	threads = 1;
	pthread_setspecific(thread_key, &thread_key);
}
