/* sendfile and splice: the other descriptor is read into, or written from, the ring itself. */
#include <errno.h>
#include <limits.h>
#include <sys/stat.h>

#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/io.h"
#include "rstream/socket/process.h"
#include "rstream/wait/sleep.h"

/* Kept apart from the socket's own EAGAIN, which may mean a wait. */
enum { PIPE_NOT_READY = -5001 };

struct other_end {
	int fd;
	off_t *offset;
	size_t room; /* whole pages that the pipe is known to have free */
};

static long read_file(struct transfer *transfer, void *span, size_t length)
{
	struct other_end *other = transfer->context;
	long got = other->offset ? sys(pread64, other->fd, span, length, *other->offset)
				 : sys(read, other->fd, span, length);

	if (got > 0 && other->offset)
		*other->offset += got;
	return got;
}

static bool is_ready(int fd, short events)
{
	struct pollfd entry = { fd, events, 0 };

	return sys(ppoll, &entry, 1, &(struct timespec){ 0 }, NULL, 0) > 0;
}

/* The call is not for this kernel or this kind of pipe, or a container's profile denies it. */
static bool is_unavailable(long result)
{
	return result == -EOPNOTSUPP || result == -ENOSYS || result == -EPERM || result == -EACCES;
}

static long read_pipe(struct transfer *transfer, void *span, size_t length)
{
	struct other_end *other = transfer->context;
	struct iovec part = { span, length };
	long got = sys(vmsplice, other->fd, &part, 1, SPLICE_F_NONBLOCK);

	if (is_unavailable(got))
		got = sys(preadv2, other->fd, &part, 1, -1L, -1L, RWF_NOWAIT);
	if (is_unavailable(got))
		got = is_ready(other->fd, POLLIN) ? sys(read, other->fd, span, length) : -EAGAIN;
	return got == -EAGAIN ? PIPE_NOT_READY : got;
}

/* How much a write takes without waiting. A pipe counts in pages, and the bytes in it may have one each. */
static size_t pipe_room(int fd)
{
	long size = sys(fcntl, fd, F_GETPIPE_SZ);
	int queued = 1;

	if (size > 0 && (sys(fcntl, fd, F_GETFL) & O_NONBLOCK || (sys(ioctl, fd, FIONREAD, &queued) == 0 && !queued)))
		return size;
	return is_ready(fd, POLLOUT) ? getpagesize() : 0;
}

/* For a pipe that cannot be told not to wait: on an older kernel, with a name, or once the kernel has spliced it. */
static long write_what_fits(struct other_end *other, const char *span, size_t length)
{
	size_t done = 0, page = getpagesize();
	long put = -EAGAIN;

	while (done < length) {
		if (!other->room)
			other->room = pipe_room(other->fd);
		if (!other->room)
			break;
		put = sys(write, other->fd, span + done, least(length - done, other->room));
		if (put <= 0)
			break;
		done += put;
		other->room -= (put + page - 1) / page * page;
	}
	return done ? (long)done : put;
}

static long write_pipe(struct transfer *transfer, void *span, size_t length)
{
	struct other_end *other = transfer->context;
	struct iovec part = { span, length };
	long put = other->room ? -EOPNOTSUPP : sys(pwritev2, other->fd, &part, 1, -1L, -1L, RWF_NOWAIT);

	if (is_unavailable(put))
		put = write_what_fits(other, span, length);
	return put == -EAGAIN ? PIPE_NOT_READY : put;
}

static bool may_be_on_link(int fd)
{
	struct sock *sock = as_sock(table_find(fd));

	return sock && sock->stream.kernel_calls & CALLS_SLOW;
}

static bool has_type(int fd, mode_t type)
{
	struct stat status;

	return sys(fstat, fd, &status) == 0 && (status.st_mode & S_IFMT) == type;
}

/* Whatever we do not know to behave like a plain read or write is left to the kernel, which judges it. */
static void require(bool plain, int fd)
{
	if (!plain)
		process_pin_descriptor(fd, REASON_FEATURE);
}

static bool is_plain_file(int fd)
{
	return has_type(fd, S_IFREG) && !(sys(fcntl, fd, F_GETFL) & (O_DIRECT | O_WRONLY | O_PATH));
}

ssize_t engine_sendfile(int fd, int source, off_t *offset, size_t count)
{
	struct other_end other = { .fd = source, .offset = offset };
	struct transfer transfer = { .direction = TX, .total = count, .move = read_file, .context = &other };

	process_pin_descriptor(source, REASON_FEATURE);
	if (offset && may_be_on_link(fd) &&
	    (!io_can_read(offset, sizeof *offset) || io_put(offset, offset, sizeof *offset)))
		return libc_result(-EFAULT);
	if (may_be_on_link(fd))
		require(is_plain_file(source) && (!offset || *offset >= 0) && count <= SSIZE_MAX, fd);
	else
		transfer.unchecked = true;

	ssize_t sent = IO(fd, &transfer, REAL(sendfile)(fd, source, offset, count));

	if (sent < 0 && errno == -IO_CHECK_FIRST)
		return engine_sendfile(fd, source, offset, count);
	if (transfer.diverted && sent > 0 && !is_ready(fd, 0)) {
		int saved = errno;
		ssize_t rest = engine_sendfile(fd, source, offset, count - sent);

		errno = saved;
		sent += rest > 0 ? rest : 0;
	}
	return sent;
}

static bool is_plain_pipe(int fd, int access)
{
	return has_type(fd, S_IFIFO) && (sys(fcntl, fd, F_GETFL) & (O_ACCMODE | O_DIRECT)) == access;
}

static void undo_nothing(void *unused)
{
	(void)unused;
}

/* Waits for one descriptor as a blocking call on it would, under SA_RESTART too. 0 or a negative errno. */
static int wait_restartably(struct pollfd *entry)
{
	long call[7] = { SYS_ppoll, (long)entry, 1, (long)&guard.timeout };

	guard_enter();
	sleep_in_call(call, NEVER, undo_nothing, NULL);
	bool failed = guard.interrupted == INTERRUPT_FAIL;

	guard_leave();
	return failed ? -EINTR : 0;
}

/* Waits as splice does on its pipe. Returns 0 or a negative errno. */
static int await_pipe(int pipe, short events, unsigned flags)
{
	struct pollfd entry = { pipe, events, 0 };

	if (is_ready(pipe, events))
		return 0;
	if (flags & SPLICE_F_NONBLOCK || sys(fcntl, pipe, F_GETFL) & O_NONBLOCK)
		return -EAGAIN;
	return wait_restartably(&entry);
}

ssize_t engine_splice(int source, off_t *source_offset, int target, off_t *target_offset, size_t count, unsigned flags)
{
	bool sending = as_sock(table_find(target));
	int fd = sending ? target : source;
	struct other_end other = { .fd = sending ? source : target };
	const unsigned known = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT;

	for (;;) {
		struct transfer transfer = { .direction = sending ? TX : RX,
					     .flags = sending && flags & SPLICE_F_MORE ? MSG_MORE : 0,
					     .total = count,
					     .move = sending ? read_pipe : write_pipe,
					     .context = &other };
		int saved = errno;

		other.room = 0;
		transfer.unchecked = !may_be_on_link(fd);
		if (!transfer.unchecked && count) {
			bool plain = !source_offset && !target_offset && !(flags & ~known) &&
				     is_plain_pipe(other.fd, sending ? O_RDONLY : O_WRONLY);
			short awaited = sending ? POLLIN : POLLOUT;
			int error = plain ? await_pipe(other.fd, awaited, flags) : 0;

			require(plain, fd);
			if (error)
				return libc_result(error);
		}

		ssize_t moved =
			IO(fd, &transfer, REAL(splice)(source, source_offset, target, target_offset, count, flags));

		/* The kernel would have gone on with whatever else the pipe holds. */
		if (sending && transfer.diverted && moved > 0 && !is_ready(fd, 0)) {
			ssize_t rest =
				engine_splice(source, NULL, target, NULL, count - moved, flags | SPLICE_F_NONBLOCK);

			errno = saved;
			return moved + (rest > 0 ? rest : 0);
		}
		if (moved >= 0 || (errno != -PIPE_NOT_READY && errno != -IO_CHECK_FIRST))
			return moved;
		errno = saved;
	}
}
