#include "rstream/socket/files.h"

#include <sys/socket.h>

#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/holders/ledger.h"
#include "rstream/holders/stamp.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/stdio_fds.h"

unsigned files_placeholders;
_Atomic unsigned files_borrowed;

static struct pool socks = POOL_OF(struct sock), placeholders = POOL_OF(struct sock);

static void add(int fd, struct file *file)
{
	files_remove_stale(fd);
	lock(&table_lock);
	if (as_sock(file))
		totals_open();
	table_enter(fd, file);
	unlock(&table_lock);
}

void files_add_set(int fd)
{
	struct set *set = table_reserve(fd) ? set_create(fd) : NULL;

	if (set)
		add(fd, &set->file);
	else
		files_remove_stale(fd);
}

struct sock *files_add_socket(int fd, bool connector)
{
	struct sock *sock = table_reserve(fd) ? pool_get(&socks) : NULL;

	if (!sock) {
		files_remove_stale(fd);
		return NULL;
	}
	lock(&sock->stream.lock);
	sock->watches = NULL;
	sock->pollers = NULL;
	sock->invitation.port = 0;
	stream_init(&sock->stream, fd, connector);
	if (stdio_fds_include(fd))
		stream_pin_new(&sock->stream, REASON_STDIO);
	unlock(&sock->stream.lock);
	add(fd, &sock->file);
	return sock;
}

void files_free_socket(struct stream *stream)
{
	pool_put(&socks, sock_of(stream));
}

void files_duplicate(int fd, int copy)
{
	bool fits = table_peek(fd) && table_reserve(copy);

	if (!fits || stdio_fds_include(copy))
		files_pin(fd, fits ? REASON_STDIO : REASON_DESCRIPTORS);
	files_remove_stale(copy);
	lock(&table_lock);
	if (fits && table_peek(fd))
		table_enter(copy, table[fd]);
	unlock(&table_lock);
}

static bool has_other_descriptors(struct sock *sock)
{
	lock(&table_lock);
	bool shared = sock->file.descriptors > 1;

	unlock(&table_lock);
	return shared;
}

/* The kernel keeps a registration while any descriptor of the socket is open, here or in a relative. */
static void return_lasting_watches(struct sock *sock, int fd)
{
	if (!watches_use_descriptor(sock, fd))
		return;
	if (has_other_descriptors(sock)) {
		stream_pin(&sock->stream, REASON_EPOLL);
	} else if (sock->stream.anchor.fd >= 0 && watches_owed_to_relative(sock)) {
		stream_hand_back(&sock->stream, REASON_EPOLL, URGENCY_FORCED);
		stream_await_release(&sock->stream, NEVER);
	}
}

/* A call that waits in the kernel keeps the connection open past a close, so only the kernel can tell when it ends. */
static void leave_close_to_kernel_calls(struct sock *sock)
{
	struct stream *stream = &sock->stream;

	if (!stream_is_engaged(stream) || !stream_has_kernel_calls(stream) || stream->anchor.fd < 0 ||
	    has_other_descriptors(sock))
		return;
	stream_hand_back(stream, REASON_CLOSED, URGENCY_FORCED);
	stream_await_release(stream, NEVER);
}

/* A placeholder sends every call the slow way, where it waits for the lock. */
static struct sock *make_placeholder(void)
{
	struct sock *placeholder = pool_get(&placeholders);

	if (!placeholder)
		return NULL;
	if (!placeholder->stream.lock.rank)
		placeholder->stream.lock.rank = RANK_PLACEHOLDER;
	/* Out of order, but whoever has a spare one only finds that it is stale, and waits for nothing. */
	while (!lock_try(&placeholder->stream.lock))
		sys(sched_yield);
	placeholder->stream.kernel_calls = CALLS_SLOW;
	placeholder->stream.busy_at = NEVER;
	return placeholder;
}

void files_end_change(int fd, struct sock *placeholder)
{
	if (!placeholder)
		return;
	lock(&table_lock);
	if (table[fd] == &placeholder->file)
		table[fd] = NULL;
	files_placeholders--;
	unlock(&table_lock);
	unlock(&placeholder->stream.lock);
	pool_put(&placeholders, placeholder);
}

/* Whether another process waits to hear that this one has closed the socket. */
static bool is_close_awaited(const struct stream *stream)
{
	return stream->share.borrowed || stream->share.went_to;
}

/* With `cleanly`, nothing here can use the socket any more. */
static void note_borrowed_close(bool cleanly)
{
	if (!cleanly)
		ledger_default();
	else if (--files_borrowed == 0)
		ledger_repay();
}

/* A call that is under way keeps the anchor open, even when no new one can reach it. */
static void announce_close(struct stream *stream, bool out_of_reach)
{
	atomic_thread_fence(memory_order_seq_cst);

	bool cleanly = out_of_reach && stream->anchor.fd >= 0 && !stream_is_engaged(stream) && !stream->waiting.holds &&
		       !stream_has_kernel_calls(stream);

	if (stream->share.borrowed)
		note_borrowed_close(cleanly);
	else if (cleanly && !stream->share.cell)
		stamp_released(stream->anchor.fd, stream->share.went_to);
}

static struct sock *remove_socket(struct sock *sock, int fd)
{
	struct stream *stream = &sock->stream;
	/* A cold socket that loses its last descriptor stays on the kernel, where any call is in order. */
	bool guarded = stream_is_engaged(stream) || is_close_awaited(stream) || has_other_descriptors(sock);
	struct sock *placeholder = guarded ? make_placeholder() : NULL;

	lock(&table_lock);
	bool last = --sock->file.descriptors == 0;
	int other = !last && stream->anchor.fd == fd ? table_other_descriptor(&sock->file, fd) : -1;

	store_release(&table[fd], placeholder ? &placeholder->file : NULL);
	files_placeholders += placeholder != NULL;
	unlock(&table_lock);

	/* A registration in an epoll set lasts for as long as anybody has the socket. */
	bool out_of_reach = placeholder && !sock->watches;

	watches_drop(sock, fd);
	if (other >= 0)
		stream_move(stream, other);
	if (last && is_close_awaited(stream))
		announce_close(stream, out_of_reach);
	if (last) {
		stream_close(stream);
		ticks_note_kernel_write();
	}
	return placeholder;
}

static bool close_may_wait(int fd)
{
	struct linger linger = anchor_linger(fd);

	return linger.l_onoff && linger.l_linger;
}

struct sock *files_begin_change(int fd)
{
	struct sock *sock = table_lock_sock(fd), *placeholder = NULL;

	if (!sock) {
		set_remove(fd);
		return NULL;
	}
	return_lasting_watches(sock, fd);
	leave_close_to_kernel_calls(sock);
	if (table_peek(fd) == &sock->file)
		placeholder = remove_socket(sock, fd);

	/* The number is free while a close lingers, and its next user must not wait for that. */
	bool early = placeholder && sock->stream.closed && !stream_is_engaged(&sock->stream) && close_may_wait(fd);

	stream_unlock(&sock->stream);
	if (!early)
		return placeholder;
	files_end_change(fd, placeholder);
	return NULL;
}

void files_remove(int fd)
{
	if (table_peek(fd))
		files_end_change(fd, files_begin_change(fd));
}

void files_remove_stale(int fd)
{
	with_locked_stream(stream, fd) {
		lock(&table_lock);
		if (stream->anchor.fd == fd)
			stream->anchor.fd = table_other_descriptor(&sock_of(stream)->file, fd);
		unlock(&table_lock);
	}
	files_remove(fd);
}

void files_pin(int fd, enum reason reason)
{
	struct sock *sock = table_lock_sock(fd);

	if (sock) {
		stream_pin(&sock->stream, reason);
		stream_unlock(&sock->stream);
	} else {
		set_expose(fd);
	}
}

void files_forget_pools(void)
{
	socks = placeholders = (struct pool)POOL_OF(struct sock);
}
