#include "rstream/base/anchor.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/sockios.h>
#include <netinet/ip.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "rstream/base/clock.h"
#include "rstream/base/limits.h"
#include "rstream/base/newer_linux.h"
#include "rstream/base/sys.h"

int anchor_option(int fd, int level, int name, int otherwise)
{
	int value = 0;

	return sys(getsockopt, fd, level, name, &value, &(socklen_t){ sizeof value }) ? otherwise : value;
}

static void set_option(int fd, int level, int name, int value)
{
	sys(setsockopt, fd, level, name, &value, sizeof value);
}

bool anchor_is_tcp(int fd)
{
	return anchor_option(fd, SOL_SOCKET, SO_PROTOCOL, 0) == IPPROTO_TCP &&
	       anchor_option(fd, SOL_SOCKET, SO_TYPE, 0) == SOCK_STREAM;
}

uint64_t anchor_inode(int fd)
{
	struct stat status;

	return sys(fstat, fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

static bool name(long call, int fd, struct in6_addr *address, uint16_t *port, uint32_t *scope)
{
	union {
		struct sockaddr_in four;
		struct sockaddr_in6 six;
	} any = { .six = { 0 } };

	if (sys_call(call, fd, (long)&any, (long)&(socklen_t){ sizeof any }, 0, 0, 0))
		return false;
	*port = ntohs(any.four.sin_port);
	if (any.four.sin_family == AF_INET) {
		*address = (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(0xffff), any.four.sin_addr.s_addr } };
		return true;
	}
	*address = any.six.sin6_addr;
	*scope = any.six.sin6_scope_id;
	return any.six.sin6_family == AF_INET6;
}

bool anchor_identify(int fd, struct tuple *tuple)
{
	return name(SYS_getpeername, fd, &tuple->peer, &tuple->peer_port, &tuple->scope) &&
	       name(SYS_getsockname, fd, &tuple->local, &tuple->local_port, &tuple->scope);
}

uint16_t anchor_port(int fd, bool of_peer)
{
	struct tuple end;

	return name(of_peer ? SYS_getpeername : SYS_getsockname, fd, &end.peer, &end.peer_port, &end.scope)
		       ? end.peer_port
		       : 0;
}

struct kernel_tcp_info anchor_info(int fd)
{
	struct kernel_tcp_info now = { .peer_window = UINT32_MAX };
	socklen_t size = sizeof now;

	if (sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &now, &size) ||
	    size < offsetof(struct kernel_tcp_info, unused_rates))
		now.state = TCP_CLOSE;
	return now;
}

int anchor_state(int fd)
{
	return anchor_info(fd).state;
}

bool anchor_lacks_counters(int fd)
{
	struct kernel_tcp_info now = { 0 };

	sys(getsockopt, fd, IPPROTO_TCP, TCP_INFO, &now, &(socklen_t){ sizeof now });
	return now.state != TCP_CLOSE && now.state != TCP_SYN_SENT && !now.segments_out && !now.segments_in;
}

static bool passes_fence(int fd)
{
	return anchor_option(fd, IPPROTO_IP, IP_TTL, 0) == UINT8_MAX ||
	       anchor_option(fd, IPPROTO_IPV6, IPV6_UNICAST_HOPS, 0) == UINT8_MAX;
}

bool anchor_has_rare_option(int fd)
{
	return anchor_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1) > 1 || anchor_option(fd, SOL_SOCKET, SO_TIMESTAMP, 0) ||
	       anchor_option(fd, SOL_SOCKET, SO_TIMESTAMPNS, 0) || anchor_option(fd, SOL_SOCKET, SO_TIMESTAMPING, 0) ||
	       anchor_option(fd, SOL_SOCKET, SO_PEEK_OFF, -1) >= 0 || anchor_option(fd, IPPROTO_TCP, TCP_ULP, 0) ||
	       sys(fcntl, fd, F_GETFL) & O_ASYNC || passes_fence(fd);
}

uint8_t anchor_traffic_class(int fd, const struct tuple *tuple)
{
	int value = IN6_IS_ADDR_V4MAPPED(&tuple->peer) ? anchor_option(fd, IPPROTO_IP, IP_TOS, 0)
						       : anchor_option(fd, IPPROTO_IPV6, IPV6_TCLASS, 0);

	return value & ~IPTOS_ECN_MASK;
}

uint64_t anchor_timeout(int fd, int which)
{
	struct timeval time = { 0 };

	sys(getsockopt, fd, SOL_SOCKET, which, &time, &(socklen_t){ sizeof time });
	return least(time.tv_sec, UINT32_MAX) * SECOND + time.tv_usec * MICROSECOND;
}

struct linger anchor_linger(int fd)
{
	struct linger linger = { 0 };

	sys(getsockopt, fd, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){ sizeof linger });
	return linger;
}

bool anchor_count_received(int fd, uint64_t *count)
{
	struct kernel_tcp_info now = anchor_info(fd);

	*count = now.received;
	return now.state != TCP_CLOSE;
}

static uint64_t queue_length(int fd, unsigned long which)
{
	int length = 0;

	sys(ioctl, fd, which, &length);
	return length;
}

uint64_t anchor_unread(int fd)
{
	return queue_length(fd, FIONREAD);
}

/* A counter and a queue's length cannot be read together, so the counter is read on both sides of the length. */
static bool sample(int fd, unsigned long which, struct kernel_tcp_info *now, uint64_t *queued)
{
	*now = anchor_info(fd);
	*queued = 0;
	if (which == SIOCOUTQ && !now->packets_out && !now->not_sent)
		return now->state == TCP_ESTABLISHED;
	for (int tries = 0; tries < 8 && now->state == TCP_ESTABLISHED; tries++) {
		struct kernel_tcp_info before = *now;

		*queued = queue_length(fd, which);
		*now = anchor_info(fd);
		if (which == FIONREAD ? before.received == now->received : before.acked == now->acked)
			return now->state == TCP_ESTABLISHED;
	}
	return false;
}

bool anchor_count_read(int fd, uint64_t *count)
{
	struct kernel_tcp_info now;
	uint64_t queued;

	if (!sample(fd, FIONREAD, &now, &queued))
		return false;
	*count = now.received - queued;
	return true;
}

bool anchor_count_written(int fd, bool connector, uint64_t *count, uint64_t *queued)
{
	struct kernel_tcp_info now;

	if (!sample(fd, SIOCOUTQ, &now, queued))
		return false;
	*count = now.acked + *queued - connector; /* the connecting end counts its SYN */
	return true;
}

long anchor_discard(int fd, size_t length)
{
	/* The kernel leaves it untouched, but valgrind wants to see a buffer. */
	static char unused[64 << 10];

	return anchor_receive(fd, unused, least(length, sizeof unused), MSG_TRUNC);
}

long anchor_receive(int fd, void *bytes, size_t length, int flags)
{
	return sys(recvfrom, fd, bytes, length, flags | MSG_DONTWAIT, NULL, NULL);
}

long anchor_transfer(int fd, bool sending, const struct iovec *parts, size_t count, int flags)
{
	struct msghdr header = { .msg_iov = (struct iovec *)parts, .msg_iovlen = count };

	return sys_call(sending ? SYS_sendmsg : SYS_recvmsg, fd, (long)&header, flags | MSG_DONTWAIT, 0, 0, 0);
}

void anchor_shut_down(int fd, int how)
{
	sys(shutdown, fd, how);
}

void anchor_raise_sigpipe(void)
{
	long process = sys(getpid), thread = sys(gettid);

	sys(tgkill, process, thread, SIGPIPE);
}

void anchor_take_error(int fd)
{
	anchor_option(fd, SOL_SOCKET, SO_ERROR, 0);
}

unsigned anchor_poll(int fd)
{
	struct pollfd entry = { fd, POLLIN | POLLRDNORM | POLLPRI | POLLOUT | POLLWRNORM | POLLRDHUP, 0 };

	sys(ppoll, &entry, 1, &(struct timespec){ 0 }, NULL, 0);
	return (unsigned short)entry.revents;
}

static long send_now(int fd, const void *bytes, size_t length, bool more)
{
	return sys(sendto, fd, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL | (more ? MSG_MORE : 0), NULL, 0);
}

static long send_with_large_buffer(int fd, const void *bytes, size_t length)
{
	int size = anchor_option(fd, SOL_SOCKET, SO_SNDBUF, 0), locks = anchor_option(fd, SOL_SOCKET, SO_BUF_LOCK, -1);
	int low_water = anchor_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 0);

	set_option(fd, SOL_SOCKET, SO_SNDBUF, INT_MAX / 2);
	set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
	long sent = send_now(fd, bytes, length, false);

	set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, low_water);
	/* An old kernel cannot resume its tuning, so there the buffer stays large. */
	if (locks >= 0) {
		set_option(fd, SOL_SOCKET, SO_SNDBUF, size / 2);
		set_option(fd, SOL_SOCKET, SO_BUF_LOCK, locks);
	}
	return sent;
}

void anchor_push(int fd)
{
	int no_delay = anchor_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);

	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, no_delay);
}

long anchor_replay(int fd, const void *bytes, size_t length, bool more)
{
	/* A send would take the error of a reset, which is the program's. */
	if (anchor_state(fd) == TCP_CLOSE)
		return -EPIPE;

	long sent = send_now(fd, bytes, length, more);

	if (more && sent == (long)length)
		return sent;
	if (sent == -EAGAIN)
		sent = send_with_large_buffer(fd, bytes, length);
	/* The peer may have seen these bytes already, so neither Nagle nor a cork may hold them. */
	anchor_push(fd);
	return sent;
}

uint32_t anchor_largest_window(int scratch_fd, uint32_t limit)
{
	uint32_t window = limit;

	set_option(scratch_fd, SOL_SOCKET, SO_SNDBUF, limit);
	/* A third of the buffer may go to the kernel's bookkeeping. */
	uint32_t usable = anchor_option(scratch_fd, SOL_SOCKET, SO_SNDBUF, 0) / 3 * 2;

	while (window > usable && window > LINK_SMALLEST_WINDOW)
		window /= 2;
	return window;
}

/* A passing shortage of memory must not turn a reset into a clean end. */
bool anchor_disconnect(int fd)
{
	enum { TRIES = 32 };
	long result = -ENOMEM;

	for (int i = 0; i < TRIES && (result == -ENOMEM || result == -ENOBUFS); i++)
		result = sys(connect, fd, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr));
	return result == 0;
}

static void wait_while(bool (*condition)(int), int fd, uint64_t time)
{
	for (uint64_t deadline = clock_now() + time; condition(fd) && clock_left(deadline);)
		sys(nanosleep, &(struct timespec){ .tv_nsec = 10 * MILLISECOND }, NULL);
}

static bool is_sending(int fd)
{
	return anchor_unsent(fd);
}

static bool is_open(int fd)
{
	return anchor_state(fd) != TCP_CLOSE;
}

/*
 * A shutdown would show the peer a clean end. Behind a fence no keep-alive probe is answered, so the kernel resets the
 * connection instead. It probes only when it has nothing to send.
 */
static void time_out(int fd)
{
	const struct keepalive hasty = { .on = true, .idle = 1, .interval = 1, .count = 1, .user_timeout = 1 };

	anchor_set_linger(fd, (struct linger){ .l_onoff = 1 });
	wait_while(is_sending, fd, SECOND / 2);
	anchor_fence(fd, (int[2]){ 0 });
	while (anchor_unread(fd) && anchor_discard(fd, anchor_unread(fd)) > 0)
		continue;
	anchor_set_keepalive(fd, &hasty);
	wait_while(is_open, fd, 5 * SECOND / 2);
}

void anchor_abort(int fd, bool then_end)
{
	if (!anchor_disconnect(fd))
		time_out(fd);
	else if (then_end)
		sys(shutdown, fd, SHUT_RDWR);
}

struct linger anchor_set_linger(int fd, struct linger linger)
{
	struct linger before = anchor_linger(fd);

	sys(setsockopt, fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger);
	return before;
}

/* No packet that has been sent with the usual hop limit, or has passed a router, has this many hops left. */
bool anchor_fence(int fd, int saved[2])
{
	saved[0] = anchor_option(fd, IPPROTO_IP, IP_MINTTL, 0);
	saved[1] = anchor_option(fd, IPPROTO_IPV6, IPV6_MINHOPCOUNT, 0);
	anchor_unfence(fd, (int[]){ UINT8_MAX, UINT8_MAX });
	return anchor_is_fenced(fd);
}

bool anchor_is_fenced(int fd)
{
	return anchor_option(fd, IPPROTO_IP, IP_MINTTL, 0) == UINT8_MAX;
}

void anchor_unfence(int fd, const int saved[2])
{
	set_option(fd, IPPROTO_IP, IP_MINTTL, saved[0]);
	set_option(fd, IPPROTO_IPV6, IPV6_MINHOPCOUNT, saved[1]);
}

struct anchor_contact anchor_contact(int fd)
{
	struct kernel_tcp_info now = anchor_info(fd);

	return (struct anchor_contact){ .silence = least(now.last_data_received, now.last_ack_received) * MILLISECOND,
					.round_trip = now.round_trip * MICROSECOND,
					.unanswered = now.state == TCP_CLOSE ? 0 : now.probes,
					.is_sending = now.packets_out || now.not_sent || now.state != TCP_ESTABLISHED };
}

struct keepalive anchor_keepalive(int fd)
{
	struct keepalive keepalive = { .on = anchor_option(fd, SOL_SOCKET, SO_KEEPALIVE, 0),
				       .idle = anchor_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 0),
				       .interval = anchor_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 0) };

	if (keepalive.on) {
		keepalive.count = anchor_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 0);
		keepalive.user_timeout = anchor_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 0);
	}
	return keepalive;
}

static void set_limits(int fd, int count, int user_timeout)
{
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, count);
	set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, user_timeout);
}

/* Setting the idle time restarts the timer from the last packet that came. */
static void set_timer(int fd, int on, int idle, int interval)
{
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, on);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, idle);
}

void anchor_set_keepalive(int fd, const struct keepalive *keepalive)
{
	set_timer(fd, keepalive->on, keepalive->idle, keepalive->interval);
	if (keepalive->on)
		set_limits(fd, keepalive->count, keepalive->user_timeout);
}

void anchor_probe(int fd, const struct keepalive *own, bool again)
{
	enum { LONGEST_INTERVAL = 32767, MOST_PROBES = 127 };

	if (again && own->on)
		set_limits(fd, MOST_PROBES, 0);
	set_timer(fd, true, 1, LONGEST_INTERVAL);
}

uint64_t anchor_user_timeout(int fd)
{
	return (uint32_t)anchor_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 0) * MILLISECOND;
}

/* The kernel tunes a buffer that the program has left alone, and one that tuning has made is never this small. */
uint32_t anchor_fitting_window(int fd)
{
	enum { SEND_BUFFER_LOCKED = 1, SMALLEST_TUNED = 40 << 10 };
	int size = anchor_option(fd, SOL_SOCKET, SO_SNDBUF, INT_MAX),
	    locks = anchor_option(fd, SOL_SOCKET, SO_BUF_LOCK, -1);
	uint32_t window = LINK_WINDOW;

	if (locks < 0 ? size >= SMALLEST_TUNED : !(locks & SEND_BUFFER_LOCKED))
		return window;
	/* Half of it stands for the peer's receive buffer. */
	while (window / 2 > (uint32_t)size && window > LINK_SMALLEST_WINDOW)
		window /= 2;
	return window;
}

/* A peer that keeps its window shut answers every probe, so only the bytes that it has left waiting tell. */
static bool has_outwaited_window(int fd, const struct kernel_tcp_info *now)
{
	uint64_t timeout = anchor_user_timeout(fd);

	return timeout && now->last_data_sent * MILLISECOND >= timeout / 2 && anchor_unsent(fd);
}

bool anchor_has_timed_out(int fd)
{
	struct kernel_tcp_info now = anchor_info(fd);

	return now.state == TCP_CLOSE &&
	       (now.retransmits || now.probes || now.backoff || has_outwaited_window(fd, &now));
}

uint64_t anchor_unsent(int fd)
{
	return queue_length(fd, SIOCOUTQ);
}

void anchor_acknowledge(int fd)
{
	/* An even value sends the acknowledgement that is owed, and then goes on delaying them. */
	sys(setsockopt, fd, IPPROTO_TCP, TCP_QUICKACK, &(int){ 2 }, sizeof(int));
}

void anchor_close_at_once(int fd)
{
	if (anchor_linger(fd).l_linger)
		sys(setsockopt, fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 0 }, sizeof(struct linger));
}
