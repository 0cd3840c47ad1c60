#include "tests/lib/ways.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>

const char *const write_ways[] = { "write",   "send",	  "sendto",   "sendmsg", "writev", "pwritev2",
				   "syscall", "sendmmsg", "sendfile", "splice",	 "cork" };
const char *const read_ways[] = { "read",	"recv",	    "recvfrom",	  "recvmsg",	"readv",
				  "preadv2",	"syscall",  "__read_chk", "__recv_chk", "recvmmsg",
				  "peek+trunc", "dontwait", "splice" };
const char *const wait_ways[] = { "blocking", "poll", "ppoll", "select", "pselect", "level", "edge", "one-shot" };

/* One piece is empty, as programs' often are. */
static void split(struct iovec pieces[3], const uint8_t *bytes, size_t length)
{
	size_t first = (length + 2) / 3;

	pieces[0] = (struct iovec){ (void *)bytes, first };
	pieces[1] = (struct iovec){ NULL, 0 };
	pieces[2] = (struct iovec){ (void *)(bytes + first), length - first };
}

static ssize_t close_pipe(int ends[2], ssize_t result)
{
	int error = errno;

	close(ends[0]);
	close(ends[1]);
	errno = error;
	return result;
}

static ssize_t splice_out(int fd, const uint8_t *bytes, size_t length)
{
	int ends[2];

	MUST(pipe2(ends, O_NONBLOCK | O_CLOEXEC));
	length = MUST(write(ends[1], bytes, length));
	return close_pipe(ends, splice(ends[0], NULL, fd, NULL, length, 0));
}

static ssize_t splice_in(int fd, uint8_t *buffer, size_t length)
{
	int ends[2];

	MUST(pipe2(ends, O_CLOEXEC));
	ssize_t result = splice(fd, NULL, ends[1], NULL, length, 0);

	CHECK(result <= 0 || read(ends[0], buffer, length) == result);
	return close_pipe(ends, result);
}

static ssize_t send_file(int fd, uint64_t offset, size_t length)
{
	static int file = -1;
	off_t start = offset % PATTERN_PERIOD, position = start;

	if (file < 0)
		file = pattern_file();
	ssize_t result = sendfile(fd, file, &position, length);

	CHECK(position == start + (result > 0 ? result : 0));
	return result;
}

static ssize_t send_corked(int fd, const uint8_t *bytes, size_t length)
{
	set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
	ssize_t result = send(fd, bytes, length, MSG_MORE);

	set_option(fd, IPPROTO_TCP, TCP_CORK, 0);
	return result;
}

ssize_t write_by(enum write_way way, int fd, uint64_t offset, size_t length)
{
	return way == BY_SENDFILE ? send_file(fd, offset, length) : write_bytes_by(way, fd, pattern_at(offset), length);
}

ssize_t write_bytes_by(enum write_way way, int fd, const uint8_t *bytes, size_t length)
{
	struct iovec pieces[3];
	struct mmsghdr messages[2] = { { .msg_hdr = { .msg_iov = pieces, .msg_iovlen = 1 } },
				       { .msg_hdr = { .msg_iov = pieces + 1, .msg_iovlen = 2 } } };

	split(pieces, bytes, length);
	switch (way) {
	case BY_SEND:
		return send(fd, bytes, length, MSG_NOSIGNAL);
	case BY_SENDTO:
		return sendto(fd, bytes, length, 0, NULL, 0);
	case BY_SENDMSG:
		return sendmsg(fd, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = 3 }, 0);
	case BY_WRITEV:
		return writev(fd, pieces, 3);
	case BY_PWRITEV2:
		return pwritev2(fd, pieces, 3, -1, 0);
	case BY_SYSCALL_WRITE:
		return syscall(SYS_write, fd, bytes, length);
	case BY_SENDMMSG:
		return sendmmsg(fd, messages, 2, 0) < 0 ? -1 : (ssize_t)messages[0].msg_len + messages[1].msg_len;
	case BY_SPLICE_OUT:
		return splice_out(fd, bytes, length);
	case BY_CORK:
		return send_corked(fd, bytes, length);
	default:
		return write(fd, bytes, length);
	}
}

static ssize_t receive_message(int fd, struct iovec pieces[3])
{
	struct sockaddr_storage name;
	char control[64];
	struct msghdr message = { .msg_name = &name,
				  .msg_namelen = sizeof(name),
				  .msg_iov = pieces,
				  .msg_iovlen = 3,
				  .msg_control = control,
				  .msg_controllen = sizeof(control),
				  .msg_flags = -1 };
	ssize_t result = recvmsg(fd, &message, 0);

	CHECK(result < 0 || (message.msg_namelen == 0 && message.msg_controllen == 0 && message.msg_flags == 0));
	return result;
}

static ssize_t receive_from(int fd, uint8_t *buffer, size_t length)
{
	struct sockaddr_storage name;
	socklen_t size = sizeof(name);
	ssize_t result = recvfrom(fd, buffer, length, 0, (struct sockaddr *)&name, &size);

	CHECK(result < 0 || size == 0);
	return result;
}

static ssize_t peek_and_discard(int fd, uint8_t *buffer, size_t length)
{
	ssize_t seen = recv(fd, buffer, length, MSG_PEEK);

	return seen <= 0 ? seen : recv(fd, buffer, seen, MSG_TRUNC);
}

ssize_t read_by(enum read_way way, int fd, uint8_t *buffer, size_t length)
{
	struct iovec pieces[3];
	struct mmsghdr message = { .msg_hdr = { .msg_iov = pieces, .msg_iovlen = 3 } };

	split(pieces, buffer, length);
	switch (way) {
	case BY_RECV:
		return recv(fd, buffer, length, 0);
	case BY_RECVFROM:
		return receive_from(fd, buffer, length);
	case BY_RECVMSG:
		return receive_message(fd, pieces);
	case BY_READV:
		return readv(fd, pieces, 3);
	case BY_PREADV2:
		return preadv2(fd, pieces, 3, -1, 0);
	case BY_SYSCALL_READ:
		return syscall(SYS_read, fd, buffer, length);
	case BY_READ_CHK:
		return __read_chk(fd, buffer, length, length);
	case BY_RECV_CHK:
		return __recv_chk(fd, buffer, length, length, 0);
	case BY_RECVMMSG:
		return recvmmsg(fd, &message, 1, 0, NULL) < 0 ? -1 : (ssize_t)message.msg_len;
	case BY_PEEK_AND_TRUNC:
		return peek_and_discard(fd, buffer, length);
	case BY_DONTWAIT:
		return recv(fd, buffer, length, MSG_DONTWAIT);
	case BY_SPLICE_IN:
		return splice_in(fd, buffer, length);
	default:
		return read(fd, buffer, length);
	}
}

static void watch(struct waiter *waiter, int operation)
{
	struct epoll_event event = { .events = waiter->events, .data.fd = waiter->fd };

	event.events |= waiter->way == BY_EDGE ? EPOLLET : waiter->way == BY_ONESHOT ? EPOLLONESHOT : 0;
	MUST(epoll_ctl(waiter->set, operation, waiter->fd, &event));
}

struct waiter waiter_open(enum wait_way way, int fd, short events)
{
	struct waiter waiter = { way, fd, -1, events, MUST(fcntl(fd, F_GETFL)) & O_NONBLOCK };

	set_nonblocking(fd, way != BY_BLOCKING);
	if (way >= BY_LEVEL) {
		waiter.set = MUST(epoll_create1(EPOLL_CLOEXEC));
		watch(&waiter, EPOLL_CTL_ADD);
	}
	return waiter;
}

static int wait_in_select(struct waiter *waiter, struct timespec limit)
{
	fd_set set;
	fd_set *readable = waiter->events & POLLIN ? &set : NULL, *writable = readable ? NULL : &set;

	FD_ZERO(&set);
	FD_SET(waiter->fd, &set);
	if (waiter->way == BY_PSELECT)
		return pselect(waiter->fd + 1, readable, writable, NULL, &limit, NULL);
	return select(waiter->fd + 1, readable, writable, NULL,
		      &(struct timeval){ limit.tv_sec, limit.tv_nsec / 1000 });
}

static int wait_in_epoll(struct waiter *waiter, int timeout)
{
	struct epoll_event events[2];
	int count = epoll_wait(waiter->set, events, 2, timeout);

	CHECK(count <= 0 || (count == 1 && events[0].data.fd == waiter->fd));
	if (count > 0 && waiter->way == BY_ONESHOT)
		watch(waiter, EPOLL_CTL_MOD);
	return count;
}

static int wait_once(struct waiter *waiter, int timeout)
{
	struct pollfd entry = { waiter->fd, waiter->events, 0 };
	struct timespec limit = clock_timespec(timeout * MILLISECOND);

	switch (waiter->way) {
	case BY_BLOCKING:
		return 1;
	case BY_POLL:
		return poll(&entry, 1, timeout);
	case BY_PPOLL:
		return ppoll(&entry, 1, &limit, NULL);
	case BY_SELECT:
	case BY_PSELECT:
		return wait_in_select(waiter, limit);
	default:
		return wait_in_epoll(waiter, timeout);
	}
}

/* A last look at the deadline could hide a lost wake-up, so the time decides too. */
bool waiter_wait(struct waiter *waiter, int timeout)
{
	uint64_t deadline = clock_now() + timeout * MILLISECOND;

	return MUST(TEMP_FAILURE_RETRY(wait_once(waiter, timeout))) && clock_left(deadline);
}

void waiter_close(struct waiter *waiter)
{
	if (waiter->set >= 0)
		close(waiter->set);
	set_nonblocking(waiter->fd, waiter->was_nonblocking);
}
