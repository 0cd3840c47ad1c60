#include "rstream/socket/io.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>

#include "rstream/base/clock.h"
#include "rstream/link/ticks.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/passing.h"
#include "rstream/stream/claim.h"
#include "rstream/wait/service.h"

enum { LONGEST_TRANSFER = 0x7ffff000, PIECEWISE_FROM = 1 << 20 };
enum {
	SEND_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR | MSG_DONTROUTE | MSG_CONFIRM | MSG_WAITALL |
		     MSG_BATCH,
	RECEIVE_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_PEEK | MSG_TRUNC | MSG_WAITALL | MSG_CMSG_CLOEXEC,
};

static bool is_rare(const struct transfer *transfer)
{
	int flags = transfer->flags;

	if (transfer->direction == TX)
		return flags & ~SEND_FLAGS;
	/* A peek that waits for all could want more than a window. */
	return flags & ~RECEIVE_FLAGS || (flags & MSG_PEEK && flags & MSG_WAITALL);
}

static long peek_one_byte(struct stream *stream, int flags)
{
	struct iovec part = { &(char){ 0 }, 1 };
	struct transfer peek = { RX, (flags & MSG_DONTWAIT) | MSG_PEEK, &part, .count = 1, .total = 1 };
	long result = transfer_run(stream, &peek);

	return result > 0 ? 0 : result;
}

static bool wants_capture(const struct stream *stream, const struct transfer *transfer)
{
	return transfer->direction == TX && unlikely(syn_capture_is_due(&stream->capture)) && !transfer->move;
}

static long serve_locked(struct stream *stream, struct transfer *transfer)
{
	bool empty_write = transfer->direction == TX && !transfer->total && !is_rare(transfer);
	int error = empty_write ? 0 : claim_for_transfer(stream, transfer);

	if (error)
		return error;
	transfer->watched = sock_of(stream)->watches;
	/* Such a write connects, or else fails. */
	if (transfer->direction == TX && (transfer->flags & ~SEND_FLAGS) == MSG_FASTOPEN && !stream_is_engaged(stream))
		return TRANSFER_BY_KERNEL;
	if (is_rare(transfer))
		stream_pin(stream, REASON_FEATURE);
	else if (transfer->unchecked)
		return IO_CHECK_FIRST;
	else if (transfer->total && wants_capture(stream, transfer))
		return syn_capture_send(stream, transfer);
	else if (transfer->total)
		return transfer_run(stream, transfer);
	/* A recv of nothing waits for a byte, and leaves it. */
	else if (stream_is_engaged(stream) && transfer->parts && transfer->direction == RX)
		return peek_one_byte(stream, transfer->flags);
	return TRANSFER_BY_KERNEL;
}

static long serve_slowly(int fd, struct transfer *transfer, struct anchor_call *call)
{
	long result = TRANSFER_BY_KERNEL;
	int saved = errno;

	io_catch_faults();
	guard_enter();
	struct sock *sock = table_lock_sock(fd);

	if (sock) {
		result = serve_locked(&sock->stream, transfer);
		if (result == TRANSFER_BY_KERNEL && table_peek(fd) != &sock->file)
			result = -EBADF;
		if (result == TRANSFER_BY_KERNEL &&
		    stream_enter_kernel(&sock->stream, transfer->direction, true, &call->ticket))
			call->sock = sock;
		stream_unlock(&sock->stream);
	}
	errno = saved;
	guard_leave();
	return result;
}

bool io_serve(int fd, struct transfer *transfer, struct anchor_call *call, ssize_t *result)
{
	struct sock *sock = as_sock(table_find(fd));
	long served;

	*call = (struct anchor_call){ .direction = transfer->direction,
				      .peeking = transfer->direction == RX && transfer->flags & MSG_PEEK };
	transfer->total = least(transfer->total, LONGEST_TRANSFER);
	call->wanted = transfer->total;
	transfer->piecewise = transfer->total >= PIECEWISE_FROM && !transfer->move &&
			      (transfer->direction == TX || transfer->flags & MSG_WAITALL);
	if (!sock) {
		guard.touched_kernel |= !guard.depth;
		return false;
	}
	if (!transfer->piecewise && !is_rare(transfer) &&
	    stream_enter_kernel(&sock->stream, transfer->direction, false, &call->ticket)) {
		/* A thread that found the socket before a close, and was counted after it, looks again. */
		if (likely(table_peek(fd) == &sock->file) && !wants_capture(&sock->stream, transfer)) {
			call->sock = sock;
			guard.touched_kernel = true;
			if (transfer->direction == TX)
				ticks_note_kernel_write();
			return false;
		}
		stream_leave_kernel(&sock->stream, transfer->direction, call->ticket, -1);
	}
	do {
		if (unlikely(load_relaxed(&guard_cancellation_used)))
			pthread_testcancel();
		served = serve_slowly(fd, transfer, call);
	} while (served == -ERESTART);
	if (served == TRANSFER_BY_KERNEL)
		return false;
	*result = libc_result(served);
	return true;
}

static ALWAYS_INLINE size_t move_quickly(struct stream *stream, enum direction direction, void *buffer, size_t size,
					 int flags, bool alone)
{
	if (unlikely(load_relaxed(&stream->route[direction]) != ROUTE_LINK))
		return 0;
	if (direction == TX)
		return transfer_quick_send(stream, buffer, size) ? size : 0;
	return transfer_quick_receive(stream, buffer, size, !(flags & MSG_DONTWAIT), alone);
}

static __attribute__((noinline)) size_t move_locked(int fd, struct sock *sock, enum direction direction, void *buffer,
						    size_t size, int flags)
{
	struct stream *stream = &sock->stream;
	size_t moved = 0;

	lock(&stream->lock);
	if (likely(table_peek(fd) == &sock->file)) {
		moved = move_quickly(stream, direction, buffer, size, flags, false);
		if (unlikely(!lock_ask_bias(&stream->lock)) && stream->serviced)
			service_want_bias();
	}
	unlock(&stream->lock);
	return moved;
}

/* One buffer on a direction that is steady on a link. Returns the count, or 0 when nothing was done. */
static ALWAYS_INLINE size_t try_quickly(int fd, enum direction direction, void *buffer, size_t size, int flags)
{
	struct sock *sock = as_sock(table_peek(fd));
	size_t moved = 0;

	if (!sock || load_relaxed(&sock->stream.route[direction]) != ROUTE_LINK || !buffer ||
	    unlikely(guard.depth | guard.vforked | !guard.faults.caught | load_relaxed(&guard_cancellation_used)))
		return 0;
	guard_enter();
	if (lock_enter_biased(&sock->stream.lock)) {
		if (likely(table_peek(fd) == &sock->file))
			moved = move_quickly(&sock->stream, direction, buffer, size, flags, true);
		lock_leave_biased();
	} else {
		moved = move_locked(fd, sock, direction, buffer, size, flags);
	}
	guard_leave();
	return moved;
}

static ALWAYS_INLINE bool send_quickly(int fd, const void *buffer, size_t size, int flags)
{
	return size - 1 < TRANSFER_QUICK_LIMIT && !(flags & (~SEND_FLAGS | MSG_MORE)) &&
	       try_quickly(fd, TX, (void *)buffer, size, flags);
}

static ALWAYS_INLINE size_t receive_quickly(int fd, void *buffer, size_t size, int flags)
{
	return flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL) ? 0 : try_quickly(fd, RX, buffer, size, flags);
}

/* A call that the kernel will refuse is given no bytes, so that it goes there. */
static struct transfer describe(enum direction direction, const struct iovec *parts, size_t count, int flags)
{
	struct transfer transfer = { .direction = direction, .flags = flags, .parts = parts, .count = count };

	for (size_t i = 0; parts && i < count; i++) {
		if (parts[i].iov_len > SSIZE_MAX) {
			transfer.total = 0;
			transfer.parts = NULL;
			break;
		}
		transfer.total += least(parts[i].iov_len, LONGEST_TRANSFER);
	}
	return transfer;
}

/* NULL for an array of the program's that the kernel will refuse. */
static const struct iovec *checked(const struct iovec *parts, size_t count)
{
	return count <= IOV_MAX && io_can_read(parts, count * sizeof *parts) ? parts : NULL;
}

static bool is_foreign(int fd)
{
	if (as_sock(table_find(fd)))
		return false;
	guard.touched_kernel |= !guard.depth;
	return true;
}

#define IO_VECTOR(fd, direction, parts, count, flags, kernel_call)                                                     \
	(is_foreign(fd) ? (kernel_call) : ({                                                                           \
		struct transfer transfer = describe(direction, parts, count, flags);                                   \
		IO(fd, &transfer, kernel_call);                                                                        \
	}))

ssize_t engine_read(int fd, void *buffer, size_t size)
{
	size_t received = receive_quickly(fd, buffer, size, 0);

	if (received || !size)
		return received ?: (size_t)REAL(read)(fd, buffer, size);

	struct iovec part = { buffer, size };

	return IO_VECTOR(fd, RX, &part, 1, 0, REAL(read)(fd, buffer, size));
}

/* Unlike recv, a read of nothing returns at once. */
static bool is_empty(int fd, const struct iovec *parts, int count)
{
	return !is_foreign(fd) && !describe(RX, checked(parts, count), count, 0).total;
}

ssize_t engine_readv(int fd, const struct iovec *parts, int count)
{
	if (is_empty(fd, parts, count))
		return REAL(readv)(fd, parts, count);
	return IO_VECTOR(fd, RX, checked(parts, count), count, 0, REAL(readv)(fd, parts, count));
}

static int flags_of_vector_call(int flags)
{
	return (flags & RWF_NOWAIT ? MSG_DONTWAIT : 0) | (flags & ~RWF_NOWAIT ? MSG_OOB : 0);
}

ssize_t engine_preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	if (offset != -1 || is_empty(fd, parts, count))
		return REAL(preadv2)(fd, parts, count, offset, flags);
	return IO_VECTOR(fd, RX, checked(parts, count), count, flags_of_vector_call(flags),
			 REAL(preadv2)(fd, parts, count, offset, flags));
}

ssize_t engine_recv(int fd, void *buffer, size_t size, int flags)
{
	struct iovec part = { buffer, size };

	return (ssize_t)receive_quickly(fd, buffer, size, flags)
		       ?: IO_VECTOR(fd, RX, &part, 1, flags, REAL(recv)(fd, buffer, size, flags));
}

ssize_t engine_recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *address, socklen_t *length)
{
	struct iovec part = { buffer, size };
	bool by_kernel = false;
	ssize_t result =
		(ssize_t)receive_quickly(fd, buffer, size, flags)
			?: IO_VECTOR(fd, RX, &part, 1, flags,
				     (by_kernel = true, REAL(recvfrom)(fd, buffer, size, flags, address, length)));

	if (!by_kernel && result >= 0 && address && io_put(length, &(socklen_t){ 0 }, sizeof *length))
		return libc_result(-EFAULT);
	return result;
}

static const struct iovec *parts_of(const struct msghdr *message)
{
	return checked(message->msg_iov, message->msg_iovlen);
}

/* Of the options that ask for one, a link honours TCP_INQ alone. An end of stream counts as a byte there. */
static void add_control_messages(int fd, struct msghdr *message)
{
	size_t room = message->msg_control ? message->msg_controllen : 0;
	struct sock *sock = as_sock(table_find(fd));
	struct pollfd entry = { .fd = fd, .events = POLLRDHUP };
	int unread = 0;

	message->msg_controllen = 0;
	if (likely(!sock || !sock->stream.anchor.tells_unread))
		return;
	if (room < CMSG_LEN(sizeof unread)) {
		message->msg_flags |= MSG_CTRUNC;
		return;
	}
	engine_ioctl(fd, FIONREAD, &unread);
	if (!unread && !stream_is_steady(&sock->stream, RX) && engine_poll(&entry, 1, 0) > 0)
		unread = 1;

	struct cmsghdr header = { .cmsg_len = CMSG_LEN(sizeof unread), .cmsg_level = SOL_TCP, .cmsg_type = TCP_CM_INQ };

	if (!io_put(message->msg_control, &header, sizeof header) &&
	    !io_put((char *)message->msg_control + CMSG_LEN(0), &unread, sizeof unread))
		message->msg_controllen = least(room, CMSG_SPACE(sizeof unread));
}

ssize_t engine_recvmsg(int fd, struct msghdr *message, int flags)
{
	bool by_kernel = false;

	if (as_sock(table_find(fd)) && !io_can_read(message, sizeof *message))
		return REAL(recvmsg)(fd, message, flags);

	ssize_t result = IO_VECTOR(fd, RX, parts_of(message), message->msg_iovlen, flags,
				   (by_kernel = true, REAL(recvmsg)(fd, message, flags)));

	if (by_kernel && result >= 0)
		passing_note_receipt(fd, message, flags);
	if (!by_kernel && result >= 0) {
		if (io_put(&message->msg_flags, &(int){ flags & MSG_CMSG_CLOEXEC }, sizeof message->msg_flags))
			return libc_result(-EFAULT);
		if (message->msg_name)
			message->msg_namelen = 0;
		add_control_messages(fd, message);
	}
	return result;
}

ssize_t engine_write(int fd, const void *buffer, size_t size)
{
	if (send_quickly(fd, buffer, size, 0))
		return size;

	struct iovec part = { (void *)buffer, size };

	return IO_VECTOR(fd, TX, &part, 1, 0, REAL(write)(fd, buffer, size));
}

ssize_t engine_writev(int fd, const struct iovec *parts, int count)
{
	return IO_VECTOR(fd, TX, checked(parts, count), count, 0, REAL(writev)(fd, parts, count));
}

ssize_t engine_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	if (offset != -1)
		return REAL(pwritev2)(fd, parts, count, offset, flags);
	return IO_VECTOR(fd, TX, checked(parts, count), count, flags_of_vector_call(flags),
			 REAL(pwritev2)(fd, parts, count, offset, flags));
}

ssize_t engine_send(int fd, const void *buffer, size_t size, int flags)
{
	if (send_quickly(fd, buffer, size, flags))
		return size;

	struct iovec part = { (void *)buffer, size };

	return IO_VECTOR(fd, TX, &part, 1, flags, REAL(send)(fd, buffer, size, flags));
}

/* A connected TCP socket ignores the address. */
ssize_t engine_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *address,
		      socklen_t length)
{
	struct iovec part = { (void *)buffer, size };

	if (address && !is_foreign(fd) && (length > sizeof(struct sockaddr_storage) || !io_can_read(address, length)))
		return REAL(sendto)(fd, buffer, size, flags, address, length);
	if (send_quickly(fd, buffer, size, flags))
		return size;
	return IO_VECTOR(fd, TX, &part, 1, flags, REAL(sendto)(fd, buffer, size, flags, address, length));
}

/* A message on any socket may carry one of ours. That alone is not worth a handler of faults. */
static bool can_read_message(int fd, const struct msghdr *message)
{
	return is_foreign(fd) ? user_is_readable(message, sizeof *message) : io_can_read(message, sizeof *message);
}

ssize_t engine_sendmsg(int fd, const struct msghdr *message, int flags)
{
	if (!can_read_message(fd, message))
		return REAL(sendmsg)(fd, message, flags);
	passing_note_send(fd, message);

	int rare = message->msg_controllen ? MSG_OOB : 0;

	return IO_VECTOR(fd, TX, parts_of(message), message->msg_iovlen, flags | rare,
			 REAL(sendmsg)(fd, message, flags));
}

static ssize_t put_length(struct mmsghdr *message, ssize_t result)
{
	if (result < 0)
		return result;
	return libc_result(io_put(&message->msg_len, &(unsigned){ result }, sizeof message->msg_len) ?: result);
}

int engine_sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	unsigned sent = 0;

	count = least(count, IOV_MAX);
	if (is_foreign(fd) || !messages || !count) {
		for (unsigned i = 0; messages && i < count && can_read_message(fd, &messages[i].msg_hdr); i++)
			passing_note_send(fd, &messages[i].msg_hdr);
		return REAL(sendmmsg)(fd, messages, count, flags);
	}
	for (int saved = errno; sent < count; errno = saved) {
		const struct msghdr *message = &messages[sent].msg_hdr;
		ssize_t result = put_length(&messages[sent], engine_sendmsg(fd, message, flags));

		if (result < 0 && !sent)
			return -1;
		sent += result >= 0;
		if (result < 0 || (size_t)result < describe(TX, message->msg_iov, message->msg_iovlen, 0).total)
			count = sent;
	}
	return sent;
}

/* After the first message the kernel keeps an error for the next call, so one that is pending is left alone. */
static bool has_error(int fd)
{
	struct pollfd entry = { .fd = fd };
	int unread = 0;

	return engine_poll(&entry, 1, 0) > 0 && entry.revents & POLLERR &&
	       (engine_ioctl(fd, FIONREAD, &unread) || !unread);
}

static int receive_many_by_kernel(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)
{
	int received = REAL(recvmmsg)(fd, messages, count, flags, timeout);

	for (int i = 0; messages && i < received; i++)
		passing_note_receipt(fd, &messages[i].msg_hdr, flags);
	return received;
}

int engine_recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)
{
	unsigned received = 0;

	if (is_foreign(fd) || !messages || !count || (timeout && !io_can_read(timeout, sizeof *timeout)) ||
	    !clock_is_valid(timeout))
		return receive_many_by_kernel(fd, messages, count, flags, timeout);

	uint64_t deadline = clock_deadline(timeout);
	int error = 0;

	/* Unlike the other reads, this one reports an error ahead of the bytes and the end of the stream. */
	if (!(flags & MSG_ERRQUEUE))
		engine_getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){ sizeof error });
	if (error)
		return libc_result(-error);
	for (int saved = errno; received < count && !(received && has_error(fd)); errno = saved) {
		int own_flags = (flags & ~MSG_WAITFORONE) | (received && flags & MSG_WAITFORONE ? MSG_DONTWAIT : 0);
		ssize_t result =
			put_length(&messages[received], engine_recvmsg(fd, &messages[received].msg_hdr, own_flags));

		if (result < 0 && !received)
			return -1;
		received += result >= 0;
		if (timeout)
			*timeout = clock_timespec(clock_left(deadline));
		if (result < 0 || (timeout && !timeout->tv_sec && !timeout->tv_nsec))
			count = received;
	}
	return received;
}
