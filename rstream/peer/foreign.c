#include "rstream/peer/foreign.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/ioctl.h>

#include "rstream/base/hidden.h"
#include "rstream/base/linker.h"
#include "rstream/base/sys.h"

enum { MOST_CLOSERS = 64, CLOSER_STACK = 256 << 10, LONGEST_DRAIN = 1024 };

static struct foreign {
	_Atomic int stand_in;
	_Atomic unsigned closers;
	_Atomic bool failed_closer;
} foreign = { .stand_in = -1 };

void foreign_open(int fd)
{
	foreign.stand_in = fd;
}

void foreign_forget(void)
{
	foreign = (struct foreign){ .stand_in = -1 };
}

void foreign_refuse_descriptors(int fd)
{
	sys(setsockopt, fd, SOL_SOCKET, SO_PASSRIGHTS, &(int){ 0 }, sizeof(int));
}

/* A socket's option of 4 or 8 bytes, or 0. */
static uint64_t option_of(int fd, int name)
{
	uint64_t value = 0;

	sys(getsockopt, fd, SOL_SOCKET, name, &value, &(socklen_t){ sizeof value });
	return value;
}

static bool is_memory(int fd)
{
	return sys(fcntl, fd, F_GET_SEALS) >= 0;
}

bool foreign_is_epoll_set(int fd)
{
	return sys(epoll_ctl, fd, EPOLL_CTL_DEL, foreign.stand_in, NULL) == -ENOENT;
}

/* The kernel changes the table first, and then closes the file, so the number is safe while this still blocks. */
static void *replace(void *number)
{
	if (sys(dup3, foreign.stand_in, (intptr_t)number, O_CLOEXEC) < 0)
		foreign.failed_closer = true;
	foreign.closers--;
	return NULL;
}

/* It inherits the service thread's mask, which blocks every signal. */
static bool start_closer(void *number)
{
	pthread_attr_t attributes;
	pthread_t thread;

	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	pthread_attr_setstacksize(&attributes, CLOSER_STACK);

	bool started = pthread_create(&thread, &attributes, replace, number) == 0;

	pthread_attr_destroy(&attributes);
	return started;
}

/* A thread of its own takes the risk. Where none can be had, this one does, with no lock held. */
static void close_elsewhere(int *fd)
{
	void *number = (void *)(intptr_t)*fd; /* NOLINT(performance-no-int-to-ptr) */
	uint64_t cookie = option_of(foreign.stand_in, SO_COOKIE);

	sys(setsockopt, *fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 0 }, sizeof(struct linger));
	foreign.failed_closer = false;
	foreign.closers++;
	if (!cookie || !linker_allocator_is_thread_safe() || !start_closer(number))
		replace(number);
	while (!foreign.failed_closer && option_of(*fd, SO_COOKIE) != cookie)
		sys_sleep(20 * MICROSECOND);
	hidden_close(fd);
}

static void close_here(int *fd)
{
	sys(dup3, foreign.stand_in, *fd, O_CLOEXEC);
	hidden_close(fd);
}

/* On a stream, descriptors travel only with bytes. */
static bool stays_empty(int fd)
{
	int unread = -1;

	return option_of(fd, SO_DOMAIN) == AF_UNIX && option_of(fd, SO_TYPE) == SOCK_STREAM &&
	       !sys(shutdown, fd, SHUT_RD) && !sys(ioctl, fd, FIONREAD, &unread) && !unread;
}

/* Even a file that cannot block may be large, so it is not let go of under hidden_lock. */
bool foreign_close(int *fd)
{
	bool may_block = *fd >= 0 && !is_memory(*fd) && !stays_empty(*fd) && !foreign_is_epoll_set(*fd);

	if (may_block)
		close_elsewhere(fd);
	else if (*fd >= 0)
		close_here(fd);
	*fd = -1;
	return may_block;
}

bool foreign_is_overwhelmed(void)
{
	return foreign.closers >= MOST_CLOSERS;
}

/* Closes the low number only if that is not the file's last. */
static int move_high(int *low)
{
	int high = hidden_copy(*low);

	if (high >= 0)
		hidden_close(low);
	return high;
}

int foreign_accept(int listener, void (*turn_away)(int *fd))
{
	lock(&hidden_lock);
	int low = hidden_mark(sys(accept4, listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));

	unlock(&hidden_lock);

	int high = low < 0 ? low : move_high(&low);

	if (low >= 0)
		turn_away(&low);
	return high;
}

/* A copy of the first message's first descriptor. Memory is moved high at once; anything else is left in *low. */
static int peek_descriptor(int from, int *low, bool *has_more)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(int))];
	} control = { 0 };
	struct iovec part = { &(char){ 0 }, 1 };
	struct msghdr header = {
		.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = CMSG_LEN(sizeof(int))
	};
	int fd = -1;

	lock(&hidden_lock);
	if (sys(recvmsg, from, &header, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC) >= 0 &&
	    control.header.cmsg_type == SCM_RIGHTS && control.header.cmsg_len == CMSG_LEN(sizeof fd))
		memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
	*has_more = fd >= 0 && header.msg_flags & MSG_CTRUNC;
	*low = fd < 0 || is_memory(fd) ? -1 : hidden_mark(fd);
	fd = *low == -1 ? hidden_adopt(fd) : -1;
	unlock(&hidden_lock);
	return fd;
}

/* Returns the length, and whether anything but bytes comes with it. */
static long peek(int from, void *bytes, size_t size, bool *has_control)
{
	struct iovec part = { bytes, size };
	struct msghdr header = { .msg_iov = &part, .msg_iovlen = 1 };
	long length = sys(recvmsg, from, &header, MSG_PEEK | MSG_DONTWAIT);

	*has_control = length >= 0 && header.msg_flags & MSG_CTRUNC;
	return length;
}

/* The message leaves the socket only once we hold its descriptor, so that the kernel drops no last reference. */
long foreign_receive(int from, void *bytes, size_t size, int *fd)
{
	bool has_descriptor, has_more = false;
	long length = peek(from, bytes, size, &has_descriptor);
	int low = -1;

	*fd = has_descriptor ? peek_descriptor(from, &low, &has_more) : -1;
	if (has_more)
		length = -EPROTO;
	else if (length > 0 || has_descriptor)
		/* The peer's close may be reported first. */
		while (sys(recvfrom, from, bytes, length, MSG_DONTWAIT) == -ECONNRESET)
			continue;
	if (low < 0)
		return length;
	/* Closing any copy of another kind of file may wait for a FUSE server. Nobody keeps such a one. */
	if (!option_of(low, SO_DOMAIN) && !foreign_is_epoll_set(low))
		*fd = low;
	else if ((*fd = move_high(&low)) < 0)
		foreign_close(&low);
	return length;
}

/* An empty message looks like the end, but for its timestamp. */
static bool is_drained(int fd)
{
	bool has_message;

	sys(setsockopt, fd, SOL_SOCKET, SO_TIMESTAMP, &(int){ 1 }, sizeof(int));

	long length = peek(fd, &(char){ 0 }, 1, &has_message);

	return (!length || length == -EAGAIN) && !has_message;
}

void foreign_hang_up(int *fd)
{
	if (*fd < 0)
		return;
	sys(shutdown, *fd, SHUT_RDWR);
	for (long i = 0, length = 1; i < LONGEST_DRAIN && (length > 0 || length == -ECONNRESET); i++) {
		int brought;

		length = foreign_receive(*fd, &(char){ 0 }, 1, &brought);
		if (foreign_close(&brought))
			break;
	}
	if (is_drained(*fd))
		hidden_close(fd);
	else
		close_elsewhere(fd);
}
