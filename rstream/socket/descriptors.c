/* Making, copying and closing descriptors. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <sys/stat.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/process.h"
#include "rstream/socket/stdio_fds.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/wait/service.h"

enum { REMEMBERED = 1 << 12 };
enum protocol { PROTOCOL_UNKNOWN, PROTOCOL_TCP, PROTOCOL_MULTIPATH, PROTOCOL_OTHER };

static _Atomic uint8_t protocols[REMEMBERED];

static enum protocol ask_protocol(int fd)
{
	if (anchor_is_tcp(fd))
		return PROTOCOL_TCP;
	return anchor_option(fd, SOL_SOCKET, SO_PROTOCOL, 0) == IPPROTO_MPTCP ? PROTOCOL_MULTIPATH : PROTOCOL_OTHER;
}

/* For a listener that is not in the table, the kernel is asked once, until the number is forgotten. */
static enum protocol listener_protocol(int fd)
{
	if (as_sock(table_peek(fd)))
		return PROTOCOL_TCP;
	if ((unsigned)fd >= REMEMBERED)
		return ask_protocol(fd);

	enum protocol protocol = load_relaxed(&protocols[fd]);

	if (!protocol && anchor_inode(fd)) {
		protocol = ask_protocol(fd);
		store_relaxed(&protocols[fd], protocol);
	}
	return protocol;
}

void (*_Atomic descriptors_closing)(unsigned first, unsigned last);

void descriptors_forget(unsigned first, unsigned last)
{
	if (unlikely(load_relaxed(&descriptors_closing)) && table_is_active())
		PROCESS_GUARDED(descriptors_closing(first, last));
	for (unsigned fd = first; fd <= last && fd < REMEMBERED; fd++)
		if (load_relaxed(&protocols[fd]))
			store_relaxed(&protocols[fd], PROTOCOL_UNKNOWN);
}

static bool is_tcp(int domain, int type, int protocol)
{
	return (domain == AF_INET || domain == AF_INET6) && (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
	       (protocol == 0 || protocol == IPPROTO_TCP);
}

static bool is_tracking(void)
{
	return load_relaxed(&table_open) && !table_bypassed();
}

/* Our descriptors must never be why the program runs out. */
static bool made_room(int fd)
{
	bool short_of_room = fd < 0 ? errno == EMFILE && hidden_next(0) >= 0 : hidden_crowded_by(fd);

	if (unlikely(short_of_room) && is_tracking())
		process_hand_back(REASON_DESCRIPTORS, fd < 0 ? DESCRIPTORS_NOW : DESCRIPTORS_SOON);
	return short_of_room && fd < 0 && is_tracking();
}

int engine_socket(int domain, int type, int protocol)
{
	int fd = REAL(socket)(domain, type, protocol);

	if (made_room(fd))
		fd = REAL(socket)(domain, type, protocol);
	if (fd < 0 || !is_tracking())
		return fd;
	if (is_tcp(domain, type, protocol)) {
		PROCESS_GUARDED(syn_filter_arm(files_add_socket(fd, true)));
	} else {
		if (fd < REMEMBERED)
			store_relaxed(&protocols[fd], protocol == IPPROTO_MPTCP ? PROTOCOL_MULTIPATH : PROTOCOL_OTHER);
		PROCESS_GUARDED(files_remove_stale(fd));
	}
	return fd;
}

static void start_if_eager(int fd)
{
	struct sock *sock = as_sock(table_find(fd));

	if (sock && unlikely(!load_relaxed(&sock->stream.busy_at)))
		upgrade_begin(&sock->stream, sock->stream.kernel_calls);
}

static unsigned place_listener(struct stream *listener)
{
	return totals_find(&listener->totals, &(struct anchor){ .fd = listener->anchor.fd });
}

/* A server's counters start at 0 here, before its first client. */
int engine_listen(int fd, int backlog)
{
	int result = REAL(listen)(fd, backlog);
	struct sock *sock = result ? NULL : as_sock(table_find(fd));

	if (sock)
		place_listener(&sock->stream);
	return result;
}

static void add_accepted(int listener_fd, int fd)
{
	struct sock *listener = table_lock_sock(listener_fd);
	struct link_options options = listener ? listener->stream.options : (struct link_options){ 0 };
	bool rare = listener && stream_pin_of(&listener->stream) == REASON_FEATURE;
	unsigned overdue = listener ? share_overdue(&listener->stream.share) : 0;
	unsigned slot = listener ? place_listener(&listener->stream) : 0;

	if (listener)
		unlock(&listener->stream.lock);

	struct sock *sock = files_add_socket(fd, false);

	if (sock)
		store_relaxed(&sock->stream.totals.slot, slot);
	syn_filter_inherit(listener_fd, sock);
	if (!sock || likely(!options.eager && !rare && !options.largest_window && !overdue))
		return;
	lock(&sock->stream.lock);
	sock->stream.options = options;
	sock->stream.share.overdue = overdue;
	if (rare)
		stream_pin_new(&sock->stream, REASON_FEATURE);
	if (options.eager)
		stream_hurry(&sock->stream);
	unlock(&sock->stream.lock);
}

static int kernel_accept(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	return flags == -1 ? REAL(accept)(fd, address, length) : REAL(accept4)(fd, address, length, flags);
}

int engine_accept4(int fd, struct sockaddr *address, socklen_t *length, int flags)
{
	/* Asked first, as another thread may close the listener during the call. */
	enum protocol protocol = is_tracking() ? listener_protocol(fd) : PROTOCOL_OTHER;
	int accepted = kernel_accept(fd, address, length, flags);

	if (made_room(accepted))
		accepted = kernel_accept(fd, address, length, flags);
	if (accepted < 0 || !is_tracking())
		return accepted;

	/* An MPTCP listener gives a plain TCP socket for a client that does not ask for more. */
	bool tcp = protocol == PROTOCOL_TCP || (protocol == PROTOCOL_MULTIPATH && anchor_is_tcp(accepted));

	PROCESS_GUARDED(tcp ? add_accepted(fd, accepted) : files_remove_stale(accepted));
	start_if_eager(accepted);
	return accepted;
}

/* The kernel has accepted the address, and both families have the port at the same place. */
static void place_caller(int fd, const struct sockaddr *address, socklen_t length)
{
	struct sock *sock = as_sock(table_find(fd));

	if (sock && address && length >= sizeof(struct sockaddr_in) && address->sa_family != AF_UNSPEC)
		totals_place_call(&sock->stream.totals, ntohs(((const struct sockaddr_in *)address)->sin_port));
}

int engine_connect(int fd, const struct sockaddr *address, socklen_t length)
{
	if (as_sock(table_find(fd)) && address && length >= sizeof address->sa_family &&
	    address->sa_family == AF_UNSPEC)
		PROCESS_GUARDED(files_pin(fd, REASON_CLOSED));

	int result = REAL(connect)(fd, address, length);

	if (result == 0 || errno == EINPROGRESS) {
		place_caller(fd, address, length);
		start_if_eager(fd);
	}
	return result;
}

int engine_epoll_create1(int flags)
{
	int fd = REAL(epoll_create1)(flags);

	if (fd >= 0 && is_tracking())
		PROCESS_GUARDED(files_add_set(fd));
	return fd;
}

/* A number that the program takes for free may be ours for a moment, before we move it high. */
static void let_hiding_finish(void)
{
	if (likely(!load_relaxed(&hidden_lock.word)) || guard.depth)
		return;
	PROCESS_GUARDED((lock(&hidden_lock), unlock(&hidden_lock)));
}

static int close_behind_placeholder(int fd, struct sock *placeholder)
{
	int cancellation;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	int result = REAL(close)(fd);

	files_end_change(fd, placeholder);
	pthread_setcancelstate(cancellation, NULL);
	return result;
}

static int close_known(int fd)
{
	int saved = errno;

	guard_enter();
	struct sock *placeholder = files_begin_change(fd);

	errno = saved;
	int result = placeholder ? close_behind_placeholder(fd, placeholder) : 0;

	guard_leave();
	return placeholder ? result : REAL(close)(fd);
}

int engine_close(int fd)
{
	descriptors_forget(fd, fd);
	if (table_find(fd)) {
		if (!table_in_vfork_child())
			return close_known(fd);
	} else if (unlikely(hidden_is(fd))) {
		if (!guard.depth)
			return libc_result(-EBADF);
		hidden_close(&fd);
		return 0;
	} else {
		let_hiding_finish();
	}
	return REAL(close)(fd);
}

static long close_span(unsigned first, unsigned last, int flags)
{
	return first > last ? 0 : sys(close_range, first, last, flags);
}

static long close_around_hidden(unsigned first, unsigned last, int flags)
{
	long result = 0;

	lock(&hidden_lock);
	for (int ours; !result && (ours = hidden_next(first)) >= 0 && (unsigned)ours <= last; first = ours + 1)
		result = close_span(first, ours - 1, flags);
	result = result ?: close_span(first, last, flags);
	unlock(&hidden_lock);
	return result;
}

static long close_range_guarded(unsigned first, unsigned last, int flags)
{
	/* Where the kernel lacks the call, the descriptors stay open and must stay known. gVisor refuses UINT_MAX. */
	long result = sys(close_range, INT_MAX, INT_MAX, 0);
	unsigned known_end = table_in_vfork_child() ? 0 : table_end;

	for (unsigned fd = first; !result && fd <= last && fd < known_end; fd++) {
		if (!table_peek(fd))
			continue;

		struct sock *placeholder = files_begin_change(fd);

		result = close_around_hidden(first, fd, flags);
		files_end_change(fd, placeholder);
		first = fd + 1;
	}
	return result ?: close_around_hidden(first, last, flags);
}

int engine_close_range(unsigned first, unsigned last, int flags)
{
	long result;

	descriptors_forget(first, last);
	if (!table_is_active() || first > last || flags & ~CLOSE_RANGE_UNSHARE)
		return libc_result(sys(close_range, first, last, flags));
	/* A table of its own is more than we can follow, if there is another thread to keep the old one. */
	if (flags && !table_in_vfork_child())
		process_hand_back(REASON_SHARED, STREAMS_FOR_GOOD);
	PROCESS_GUARDED(result = close_range_guarded(first, last, flags));
	return libc_result(result);
}

/* A vfork child's copy is unknown to the table, and about to be inherited. */
static bool pin_if_vfork_child(int fd)
{
	if (!table_is_active() || !table_in_vfork_child())
		return false;
	if (!table_is_replaced(fd))
		PROCESS_GUARDED(files_pin(fd, REASON_EXEC));
	return true;
}

static int kernel_copy(int fd, int command, int lowest)
{
	return command < 0 ? REAL(dup)(fd) : REAL(fcntl)(fd, command, lowest);
}

int descriptors_copy(int fd, int command, int lowest)
{
	if (unlikely(hidden_is(fd)) && !guard.depth)
		return libc_result(-EBADF);
	let_hiding_finish();

	int copy = kernel_copy(fd, command, lowest);

	if (copy < 0 && made_room(copy))
		copy = kernel_copy(fd, command, lowest);
	if (copy >= 0 && (table_peek(fd) || table_peek(copy)) && !guard.depth && !pin_if_vfork_child(fd))
		PROCESS_GUARDED(files_duplicate(fd, copy));
	return copy;
}

int engine_dup(int fd)
{
	return descriptors_copy(fd, -1, 0);
}

static int kernel_dup3(int fd, int target, int flags)
{
	return flags < 0 ? REAL(dup2)(fd, target) : REAL(dup3)(fd, target, flags);
}

/* True also where /proc does not tell. */
static bool has_other_threads(void)
{
	return sys_count_threads() != 1U + service_is_running();
}

static bool is_open(int fd)
{
	return sys(fcntl, fd, F_GETFD) >= 0;
}

/* Another thread's call on the target may be past the table already, or be restarted by the kernel. */
static void pin_if_used_unseen(int fd, int target)
{
	if (stdio_fds_include(target))
		files_pin(fd, REASON_STDIO);
	else if (table_peek(fd) && is_open(target) && !hidden_is(target) && has_other_threads())
		files_pin(fd, REASON_DESCRIPTORS);
}

static int replace(int fd, int target, int flags)
{
	int saved = errno;
	bool same = table_peek(fd) && table_peek(fd) == table_peek(target);

	/* A call that is going to fail closes nothing, and nor does one that puts back the same file. */
	if (same || !is_open(fd) || (flags >= 0 && flags & ~O_CLOEXEC))
		return kernel_dup3(fd, target, flags);
	pin_if_used_unseen(fd, target);

	struct sock *placeholder = files_begin_change(target);

	errno = saved;
	lock(&hidden_lock);
	int result = kernel_dup3(fd, target, flags);

	if (result >= 0)
		hidden_cede(target);
	unlock(&hidden_lock);
	saved = errno;
	files_end_change(target, placeholder);
	if (result >= 0)
		files_duplicate(fd, target);
	errno = saved;
	return result;
}

int engine_dup3(int fd, int target, int flags)
{
	descriptors_forget(target, target);
	if (!table_is_active() || fd == target)
		return kernel_dup3(fd, target, flags);
	if (hidden_is(fd))
		return libc_result(-EBADF);
	if (!table_peek(fd) && !table_peek(target) && !service_is_running() && !hidden_is(target))
		return kernel_dup3(fd, target, flags);
	if (pin_if_vfork_child(fd)) {
		int result = kernel_dup3(fd, target, flags);

		if (result >= 0)
			table_note_replaced(target);
		return result;
	}

	bool ours = hidden_is(target);

	if (ours)
		process_hand_back(REASON_DESCRIPTORS, DESCRIPTORS_UNTIL_RESUME);
	guard_enter();
	int result = replace(fd, target, flags);

	guard_leave();
	if (ours)
		process_resume();
	return result;
}
