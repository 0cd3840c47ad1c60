/* Options, flags and shutdown: what a link must honour, and what only the kernel can. */
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/hidden.h"
#include "rstream/base/random.h"
#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/invitation.h"
#include "rstream/socket/io.h"
#include "rstream/socket/process.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/stream/borrowed.h"
#include "rstream/stream/claim.h"
#include "rstream/stream/usage.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/progress.h"

enum { IOCTL_TYPE_SOCKET = 0x89 };
enum { BY_KERNEL = 1 }; /* in place of 0 or a negative errno */

/* Runs `action` on the socket's stream, if there is one: locked, and claimed unless its owner is silent. */
#define WITH_STREAM(name, fd, action)                                                                                  \
	do {                                                                                                           \
		if (!as_sock(table_find(fd)))                                                                          \
			break;                                                                                         \
		int saved_errno = errno;                                                                               \
		guard_enter();                                                                                         \
		with_locked_stream(name, fd) {                                                                         \
			claim_briefly(name);                                                                           \
			action;                                                                                        \
		}                                                                                                      \
		guard_leave();                                                                                         \
		errno = saved_errno;                                                                                   \
	} while (0)

static void reread_options(int fd)
{
	WITH_STREAM(stream, fd, if (stream_is_engaged(stream)) stream_read_options(stream));
}

static void pin_for_feature(int fd)
{
	WITH_STREAM(stream, fd, stream_pin(stream, REASON_FEATURE));
}

static int shut_down(struct stream *stream, int how)
{
	if (stream_is_engaged(stream))
		return stream_shutdown(stream, how);
	if (!claim_for_shutdown(stream, how))
		return 0;
	stream_before_shutdown(stream);
	return BY_KERNEL;
}

int engine_shutdown(int fd, int how)
{
	int result = BY_KERNEL;

	if (how == SHUT_RD || how == SHUT_WR || how == SHUT_RDWR)
		WITH_STREAM(stream, fd, result = shut_down(stream, how));
	return result > 0 ? REAL(shutdown)(fd, how) : libc_result(result);
}

int engine_fcntl(int fd, int command, long argument)
{
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		return descriptors_copy(fd, command, argument);
	if (unlikely(hidden_is(fd)) && !guard.depth)
		return libc_result(-EBADF);
	if (command == F_SETFL && argument & O_ASYNC)
		pin_for_feature(fd);

	int result = REAL(fcntl)(fd, command, argument);

	if (command == F_SETFL && result == 0)
		reread_options(fd);
	return result;
}

/* -1 when the kernel knows. */
static int count_unread(struct stream *stream)
{
	struct snapshot snapshot;

	if (!claim_briefly(stream))
		return 0;
	if (!stream_is_engaged(stream))
		return -1;
	if (link_needs_progress(stream->session.link) && batch_before_empty_call()) {
		stream->waiting.holds++;
		unlock(&stream->lock);
		progress_run();
		lock(&stream->lock);
		stream_let_go(stream);
	}
	/* The thread that drives a fabric may not have told the stream's watches yet. */
	if (ready_events(stream, READABLE, &snapshot) && link_needs_progress(stream->session.link))
		stream_wake(stream);
	return stream_is_engaged(stream) ? (int)session_unread(&stream->session, stream->route[RX]) : -1;
}

static bool is_harmless_request(unsigned long request)
{
	return request == FIONBIO || request == FIONREAD || request == FIOCLEX || request == FIONCLEX ||
	       request == SIOCOUTQ || request == TCGETS || request == TIOCGWINSZ || request >> 8 == IOCTL_TYPE_SOCKET;
}

int engine_ioctl(int fd, unsigned long request, void *argument)
{
	unsigned known = request;
	int unread = -1, queued = 0;

	if (unlikely(hidden_is(fd)) && !guard.depth)
		return libc_result(-EBADF);
	if (!is_harmless_request(known))
		pin_for_feature(fd);
	if (known == FIONREAD && argument)
		WITH_STREAM(stream, fd, unread = count_unread(stream));
	if (unread >= 0)
		return libc_result(io_put(argument, &unread, sizeof unread));

	int result = REAL(ioctl)(fd, request, argument);

	if (known == FIONBIO && result == 0)
		reread_options(fd);
	if ((known == SIOCOUTQ || known == SIOCOUTQNSD) && result == 0) {
		WITH_STREAM(stream, fd, queued = tcp_info_queued(stream));
		*(int *)argument += queued;
	}
	return result;
}

static bool is_harmless_socket_option(int name)
{
	switch (name) {
	case SO_REUSEADDR:
	case SO_REUSEPORT:
	case SO_KEEPALIVE:
	case SO_LINGER:
	case SO_SNDBUF:
	case SO_RCVBUF:
	case SO_SNDBUFFORCE:
	case SO_RCVBUFFORCE:
	case SO_SNDLOWAT:
	case SO_RCVTIMEO:
	case SO_SNDTIMEO:
	case SO_RCVTIMEO_NEW:
	case SO_SNDTIMEO_NEW:
	case SO_OOBINLINE:
	case SO_BROADCAST:
	case SO_DONTROUTE:
	case SO_DEBUG:
	case SO_PRIORITY:
	case SO_MARK:
	case SO_BINDTODEVICE:
	case SO_BUSY_POLL:
	case SO_PREFER_BUSY_POLL:
	case SO_BUSY_POLL_BUDGET:
	case SO_RESERVE_MEM:
	case SO_TXREHASH:
	case SO_NO_CHECK:
	case SO_DETACH_REUSEPORT_BPF:
	case SO_ZEROCOPY: /* it only permits a flag, which hands back */
	case SO_INCOMING_CPU:
	case SO_ATTACH_REUSEPORT_CBPF:
	case SO_ATTACH_REUSEPORT_EBPF:
		return true;
	default:
		return false;
	}
}

static bool is_harmless_tcp_option(int name)
{
	switch (name) {
	case TCP_NODELAY:
	case TCP_MAXSEG:
	case TCP_CORK:
	case TCP_KEEPIDLE:
	case TCP_KEEPINTVL:
	case TCP_KEEPCNT:
	case TCP_SYNCNT:
	case TCP_LINGER2:
	case TCP_DEFER_ACCEPT:
	case TCP_WINDOW_CLAMP:
	case TCP_QUICKACK:
	case TCP_CONGESTION:
	case TCP_THIN_LINEAR_TIMEOUTS:
	case TCP_USER_TIMEOUT:
	case TCP_THIN_DUPACK:
	case TCP_FASTOPEN:
	case TCP_FASTOPEN_CONNECT:
	case TCP_FASTOPEN_KEY:
	case TCP_FASTOPEN_NO_COOKIE:
	case TCP_NOTSENT_LOWAT:
	case TCP_SAVE_SYN:
	case TCP_INQ:
		return true;
	default:
		return false;
	}
}

static bool is_harmless_option(int level, int name, const void *value, socklen_t length)
{
	int number = 0;

	if (level == SOL_SOCKET && name == SO_RCVLOWAT && length >= sizeof number &&
	    io_can_read(value, sizeof number)) {
		memcpy(&number, value, sizeof number);
		return number == 0 || number == 1;
	}
	/* Packets with the highest hop limit would pass the peer's fence. */
	if (((level == IPPROTO_IP && name == IP_TTL) || (level == IPPROTO_IPV6 && name == IPV6_UNICAST_HOPS)) &&
	    length && io_can_read(value, 1))
		return *(const uint8_t *)value != UINT8_MAX;
	if (level == SOL_SOCKET)
		return is_harmless_socket_option(name);
	if (level == IPPROTO_TCP)
		return is_harmless_tcp_option(name);
	/* A stream that asked for IPsec must not be carried around it. */
	return (level == IPPROTO_IP && name != IP_XFRM_POLICY && name != IP_IPSEC_POLICY) ||
	       (level == IPPROTO_IPV6 && name != IPV6_XFRM_POLICY && name != IPV6_IPSEC_POLICY);
}

static int get_own(struct stream *stream, int name)
{
	stream_step(stream);
	if (name == FABSOCK_OPTION_PATH)
		return stream_is_steady(stream, TX) ? stream_path(stream) : PATH_KERNEL;
	if (name == FABSOCK_OPTION_WINDOW && stream->session.link)
		return stream->session.link->window;
	if (name == FABSOCK_OPTION_WINDOW)
		return stream->options.largest_window ?: LINK_WINDOW;
	if (name == FABSOCK_OPTION_SENDS || name == FABSOCK_OPTION_RECEIVES)
		return name == FABSOCK_OPTION_SENDS ? stream->options.limits.sends : stream->options.limits.receives;
	if (name == FABSOCK_OPTION_INLINE)
		return stream->options.limits.inline_size;
	if (name == FABSOCK_OPTION_SIDE_PORT)
		return settings.side_port_first +
		       random_number() % (settings.side_port_last - settings.side_port_first + 1);
	return name == FABSOCK_OPTION_REASON ? (int)stream_reason(stream) : -1;
}

static int set_own_locked(struct stream *stream, int name, long value)
{
	switch (name) {
	case FABSOCK_OPTION_HAND_BACK:
		stream_hand_back(stream, REASON_REQUESTED, URGENCY_GENTLE);
		return 0;
	case FABSOCK_OPTION_UPGRADE:
		stream_hurry(stream);
		return 0;
	case FABSOCK_OPTION_WINDOW:
		stream->options.largest_window = LINK_SMALLEST_WINDOW;
		while (stream->options.largest_window < value && stream->options.largest_window < LINK_WINDOW)
			stream->options.largest_window *= 2;
		return 0;
	case FABSOCK_OPTION_SENDS:
		stream->options.limits.sends = least(most(value, LINK_SHORTEST_QUEUE), LINK_SENDS);
		return 0;
	case FABSOCK_OPTION_RECEIVES:
		stream->options.limits.receives = least(most(value, LINK_SHORTEST_QUEUE), LINK_RECEIVES);
		return 0;
	case FABSOCK_OPTION_INLINE:
		stream->options.limits.inline_size = least(value, UINT16_MAX);
		return 0;
	default:
		return -ENOPROTOOPT;
	}
}

static int set_own(int fd, int name, int value)
{
	int result = -ENOPROTOOPT;

	if (name < FABSOCK_OPTION_HAND_BACK || name > FABSOCK_OPTION_INLINE)
		return result;
	if (name == FABSOCK_OPTION_WINDOW && value <= 0)
		return -EINVAL;
	WITH_STREAM(stream, fd, result = set_own_locked(stream, name, value));

	struct sock *sock = as_sock(table_find(fd));

	if (!result && name == FABSOCK_OPTION_UPGRADE && sock && anchor_state(fd) == TCP_ESTABLISHED)
		upgrade_begin(&sock->stream, sock->stream.kernel_calls);
	return result;
}

/* Programs switch off what was never on. */
static bool has_value(int fd, int level, int name, const void *value, socklen_t length)
{
	uint8_t now[2 * sizeof(int)];
	socklen_t size = length;

	return value && length >= sizeof(int) && length <= sizeof now &&
	       !sys(getsockopt, fd, level, name, now, &size) && size == length && io_can_read(value, length) &&
	       !memcmp(now, value, length);
}

/* A window is fixed for an epoch, so a smaller send buffer takes a new one. */
static void follow_option(struct stream *stream)
{
	if (!stream_is_engaged(stream))
		return;
	stream_read_options(stream);
	stream_post(stream);
	if (anchor_fitting_window(stream->anchor.fd) < stream->session.link->window)
		stream_hand_back(stream, REASON_UPGRADING, URGENCY_GENTLE);
}

static void follow_send_buffer(struct stream *stream)
{
	stream->overflow = (struct overflow){ .chosen = true };
	follow_option(stream);
}

static void follow_timeout(struct stream *stream, enum direction direction, bool negative)
{
	bool changed = negative != (share_overdue(&stream->share) >> direction & 1);

	if (changed)
		share_set_overdue(&stream->share, direction, negative);
	/* The connections in a listener's queue keep what they have, and accept could not tell them from later ones. */
	if (changed && anchor_state(stream->anchor.fd) == TCP_LISTEN && anchor_poll(stream->anchor.fd) & POLLIN)
		stream_pin(stream, REASON_FEATURE);
	follow_option(stream);
}

static void follow_cork(struct stream *stream, bool on)
{
	stream->session.corked = on;
	if (!on)
		cork_push(stream);
}

static bool selects_route(int level, int name)
{
	if (level == SOL_SOCKET)
		return name == SO_MARK || name == SO_BINDTODEVICE;
	return (level == IPPROTO_IP && name == IP_TOS) || (level == IPPROTO_IPV6 && name == IPV6_TCLASS);
}

/* The kernel has taken the value, so it can be read. A timeout begins with its seconds. */
static void follow(int fd, int level, int name, const void *value)
{
	int64_t seconds;
	int on;

	if (level == IPPROTO_TCP && name == TCP_CORK) {
		memcpy(&on, value, sizeof on);
		WITH_STREAM(stream, fd, follow_cork(stream, on));
	} else if (selects_route(level, name)) {
		WITH_STREAM(stream, fd, stream_check_route(stream));
	} else if (level == IPPROTO_TCP && (name == TCP_USER_TIMEOUT || name == TCP_INQ)) {
		WITH_STREAM(stream, fd, follow_option(stream));
	} else if (level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE)) {
		WITH_STREAM(stream, fd, follow_send_buffer(stream));
	} else if (level == SOL_SOCKET && (name == SO_RCVTIMEO || name == SO_RCVTIMEO_NEW)) {
		memcpy(&seconds, value, sizeof seconds);
		WITH_STREAM(stream, fd, follow_timeout(stream, RX, seconds < 0));
	} else if (level == SOL_SOCKET && (name == SO_SNDTIMEO || name == SO_SNDTIMEO_NEW)) {
		memcpy(&seconds, value, sizeof seconds);
		WITH_STREAM(stream, fd, follow_timeout(stream, TX, seconds < 0));
	}
}

static int set_borrowed(struct stream *stream, int fd, int level, int name, const void *value, socklen_t length)
{
	int result = borrowed_set(stream, fd, level, name, value, length);

	if (!result && level == IPPROTO_TCP && name == TCP_NODELAY && memcmp(value, &(int){ 0 }, sizeof(int)) != 0)
		cork_push(stream);
	return result;
}

static int get_borrowed(struct stream *stream, int fd, int level, int name, void *value, socklen_t *length)
{
	int result = borrowed_get(stream, fd, level, name, value, length);

	if (!result && level == IPPROTO_TCP && name == TCP_INFO)
		tcp_info_add_link(stream, value, *length);
	return result;
}

int engine_setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	if (!as_sock(table_find(fd)))
		return REAL(setsockopt)(fd, level, name, value, length);
	if (level == SOL_FABSOCK && name == FABSOCK_OPTION_INVITATION)
		return libc_result(invitation_send(fd, value, length));
	if (level == SOL_FABSOCK) {
		int number = 0;

		if (value && length >= sizeof number)
			memcpy(&number, value, sizeof number);
		return libc_result(set_own(fd, name, number));
	}
	if (level == IPPROTO_TCP && name == TCP_SAVE_SYN && syn_capture_is_wanted())
		return syn_filter_set_option(fd, value, length);
	if (!is_harmless_option(level, name, value, length) && !has_value(fd, level, name, value, length))
		pin_for_feature(fd);

	int result = BY_KERNEL;

	if (borrowed_is(level, name))
		WITH_STREAM(stream, fd, result = set_borrowed(stream, fd, level, name, value, length));
	result = result == BY_KERNEL ? REAL(setsockopt)(fd, level, name, value, length) : libc_result(result);
	if (result == 0)
		follow(fd, level, name, value);
	return result;
}

int engine_getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	struct sock *sock = as_sock(table_find(fd));
	int result = BY_KERNEL, own = -1;

	if (sock && level == IPPROTO_TCP && (name == TCP_SAVE_SYN || name == TCP_SAVED_SYN) && syn_capture_is_wanted())
		return syn_filter_get_option(fd, name, value, length);
	if (sock && level == SOL_FABSOCK && name == FABSOCK_OPTION_INVITATION)
		return libc_result(invitation_get(fd, value, length));
	/* A test that waits for an upgrade makes no other call. */
	if (CHECKED_BUILD && sock && level == SOL_FABSOCK && sock->stream.pooled.forced_looks)
		upgrade_begin(&sock->stream, sock->stream.kernel_calls);
	if (sock && level == IPPROTO_TCP && name == TCP_ZEROCOPY_RECEIVE)
		pin_for_feature(fd);
	if (sock && (borrowed_is(level, name) || (level == IPPROTO_TCP && name == TCP_INFO)))
		WITH_STREAM(stream, fd, result = get_borrowed(stream, fd, level, name, value, length));
	if (result != BY_KERNEL)
		return libc_result(result);

	bool error_is_ours = sock && level == SOL_SOCKET && name == SO_ERROR && sock->stream.kernel_calls & CALLS_SLOW;

	if (sock && (error_is_ours || level == SOL_FABSOCK) && io_can_read(length, sizeof *length) &&
	    *length >= sizeof own)
		WITH_STREAM(stream, fd, own = error_is_ours ? stream_take_error(stream) ?: -1 : get_own(stream, name));
	if (own < 0)
		return REAL(getsockopt)(fd, level, name, value, length);
	return libc_result(io_put(value, &own, sizeof own)
				   ?: io_put(length, &(socklen_t){ sizeof own }, sizeof *length));
}
