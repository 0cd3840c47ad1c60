/* fork: the parent gives each file a shared cell, and the child forgets all that the parent had going. */
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/holders/ledger.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/poll.h"
#include "rstream/socket/process.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/service.h"

static const uint64_t LOADING_PATIENCE = SECOND, RETRY = 100 * MICROSECOND;

static THREAD_LOCAL struct fork_progress {
	bool daemonizing, forking, amid_loading, has_fork_lock;
} this_thread;
static struct lock fork_lock = LOCK_OF(RANK_FORK);

/* The parent is about to vanish unseen, so its child needs every stream on the kernel. */
static void prepare_for_daemon(void)
{
	service_pause(REASON_SHARED);
	if (service_has_run()) {
		for_each_locked_stream(stream)
			stream_hand_back(stream, REASON_SHARED, URGENCY_FORCED);
		for_each_locked_stream(stream)
			stream_await_release(stream, NEVER);
	}
	service_suspend(REASON_SHARED, clock_now() + OVERDUE_AFTER / 2, STOP_OR_ABANDON);
	service_resume();
}

void process_daemonize(bool leaving)
{
	this_thread.daemonizing = leaving;
	if (leaving)
		IF_ACTIVE(prepare_for_daemon());
	else
		process_resume();
}

bool process_is_forking(void)
{
	return this_thread.forking;
}

/* Whoever has the lock, or has dropped it to wait, may be past its look at `kernel_calls`. */
static bool is_amid_call(struct stream *stream)
{
	if (!lock_try(&stream->lock))
		return true;

	bool held = stream->waiting.holds;

	unlock(&stream->lock);
	return held;
}

/* Whether this process goes on using the socket without a further call to say so. */
static bool is_in_use(struct sock *sock)
{
	struct stream *stream = &sock->stream;
	uint64_t kernel_calls = atomic_fetch_or(&stream->kernel_calls, CALLS_UNCLAIMED);

	/* A first use that is still waiting for the owner has counted this process already. */
	if (kernel_calls & CALLS_UNCLAIMED)
		return stream->share.user;

	bool used = stream->share.ownership || sock->watches || load_relaxed(&stream->busy_at) == NEVER ||
		    is_amid_call(stream) || stream_has_kernel_calls(stream);

	if (used)
		stream->kernel_calls &= ~CALLS_UNCLAIMED;
	return used;
}

static size_t count_unshared(void)
{
	size_t unshared = 0;

	table_for_each(fd, file)
		unshared += !share_of(file)->cell;
	return unshared;
}

static void share_files(void)
{
	share_reserve(count_unshared());
	table_for_each(fd, file) {
		struct sock *sock = as_sock(file);
		struct set *set = as_set(file);

		if (sock)
			share_share(&sock->stream.share, is_in_use(sock));
		else
			share_share(&set->share, !set->inherited || set->share.user);
	}
}

static void pause_briefly(void)
{
	struct timespec pause = clock_timespec(RETRY);

	sys(nanosleep, &pause, NULL);
}

/* The holder may itself be waiting for this thread: for the allocator, the dynamic linker or the list of handlers. */
static bool lock_if_soon(struct lock *wanted)
{
	for (uint64_t deadline = clock_now() + LOADING_PATIENCE; !lock_try(wanted); pause_briefly())
		if (!clock_left(deadline))
			return false;
	return true;
}

void process_hold_off_forks(void)
{
	this_thread.has_fork_lock = lock_if_soon(&fork_lock);
}

void process_allow_forks(void)
{
	if (this_thread.has_fork_lock)
		unlock(&fork_lock);
	this_thread.has_fork_lock = false;
}

void process_expect_fork(void)
{
	/* The handlers may not be registered yet. */
	if (!load_relaxed(&table_open))
		ledger_default();
	if (load_relaxed(&progress_loading.word) && !guard.depth)
		PROCESS_GUARDED(lock_if_soon(&progress_loading) ? unlock(&progress_loading) : (void)0);
}

static void unlock_after_fork(void)
{
	unlock(&share_lock);
	unlock(&table_lock);
	process_allow_forks();
	if (!this_thread.amid_loading)
		unlock(&progress_loading);
}

/* Behind a placeholder, the table and the kernel disagree. */
static void lock_for_fork(void)
{
	for (;; pause_briefly()) {
		this_thread.amid_loading = !lock_if_soon(&progress_loading);
		process_hold_off_forks();
		lock(&table_lock);
		lock(&share_lock);
		if (!files_placeholders)
			return;
		unlock_after_fork();
	}
}

void process_before_fork(void)
{
	int saved = errno;

	this_thread.forking = table_is_active();
	if (!this_thread.forking) {
		ledger_default();
		return;
	}
	guard_enter();
	if (transport_unsent())
		transport_send_all();
	lock_for_fork();
	share_files();
	/* With no memory to tell each other what they do, neither process may leave the kernel. */
	if (count_unshared()) {
		unlock_after_fork();
		process_pin_all(REASON_MEMORY);
		lock_for_fork();
	}
	ledger_before_fork();
	totals_open();
	lock(&hidden_lock);
	lock(&pool_lock);
	errno = saved;
}

static void finish_fork(void)
{
	unlock(&pool_lock);
	unlock(&hidden_lock);
	unlock_after_fork();
	this_thread.forking = false;
}

void process_after_fork_in_parent(void)
{
	if (!this_thread.forking)
		return;
	finish_fork();
	if (this_thread.daemonizing)
		process_leave_relatives();
	guard_leave();
}

void process_after_fork_in_child(void)
{
	if (!this_thread.forking)
		return;

	int saved = errno;

	finish_fork();
	fork_lock = (struct lock)LOCK_OF(RANK_FORK);
	table_adopt_process();
	guard_after_fork();
	hidden_drop_all();
	upgrade_forget();
	share_note_birth();
	ledger_after_fork_in_child();
	/* Half of libfabric is here, and no thread to finish it. */
	if (this_thread.amid_loading) {
		progress_loading = (struct lock)LOCK_OF(RANK_LOADING);
		service_forbid(REASON_NO_LIBFABRIC);
	}
	poll_forget();
	files_forget_pools();
	set_forget_pool();
	watches_forget_pool();
	table_for_each(fd, file) {
		struct sock *sock = as_sock(file);

		if (!sock) {
			set_forget(as_set(file));
			continue;
		}
		watches_forget(sock);
		stream_forget(&sock->stream, fd);
	}
	this_thread = (struct fork_progress){ 0 };
	process_forget_threads();
	errno = saved;
	guard_leave();
}

bool process_watch_forks(void)
{
	static _Atomic bool asked, refused;

	if (!atomic_exchange(&asked, true))
		refused =
			pthread_atfork(process_before_fork, process_after_fork_in_parent, process_after_fork_in_child);
	return !refused;
}
