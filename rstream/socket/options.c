/* Options, flags and shutdown: what a link must honour, and what only the kernel can. */
#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/peer/remote/route.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/epoll/set.h"
#include "rstream/socket/io.h"
#include "rstream/socket/process.h"
#include "rstream/socket/syn_capture_filter.h"
#include "rstream/stream/step.h"
#include "rstream/stream/borrowed.h"
#include "rstream/stream/claim.h"
#include "rstream/stream/counters.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/progress.h"

enum { IOCTL_TYPE_SOCKET = 0x89 };

/* Runs `act` on the socket's stream, locked, and claimed unless its owner is silent. Returns its result, or
 * `otherwise`. */
static long with_stream(int fd, long (*act)(struct stream *, long), long argument, long otherwise)
{
	if (!as_sock(table_find(fd)))
		return otherwise;

	int saved = errno;

	guard_enter();
	struct sock *sock = table_lock_sock(fd);

	if (sock) {
		claim_briefly(&sock->stream);
		otherwise = act(&sock->stream, argument);
		stream_unlock(&sock->stream);
	}
	guard_leave();
	errno = saved;
	return otherwise;
}

static long reread(struct stream *stream, long unused)
{
	if (stream_is_engaged(stream))
		stream_read_options(stream);
	return unused;
}

static long count_queued(struct stream *stream, long unused)
{
	(void)unused;
	return counters_queued(stream);
}

static long pin(struct stream *stream, long reason)
{
	stream_pin(stream, reason);
	return 0;
}

static long shut_down(struct stream *stream, long how)
{
	if (stream_is_engaged(stream))
		return stream_shutdown(stream, how);
	if (!claim_for_shutdown(stream, how))
		return 0;
	/* The lock keeps an upgrade from beginning only until the anchor shows the shutdown. */
	if (!stream->policy.pin && (stream->phase == PHASE_SEEKING || stream->heat))
		stream->policy.pin = stream->policy.reason == REASON_NOT_BUSY ? REASON_NOT_BUSY : REASON_CLOSED;
	stream_hand_back(stream, REASON_CLOSED, URGENCY_GENTLE);
	return 1;
}

int engine_shutdown(int fd, int how)
{
	long result = how == SHUT_RD || how == SHUT_WR || how == SHUT_RDWR ? with_stream(fd, shut_down, how, 1) : 1;

	return result > 0 ? REAL(shutdown)(fd, how) : libc_result(result);
}

int engine_fcntl(int fd, int command, long argument)
{
	if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
		return descriptors_copy(fd, command, argument);
	if (unlikely(hidden_is(fd)) && !guard.depth)
		return libc_result(-EBADF);
	if (command == F_SETFL && argument & O_ASYNC)
		with_stream(fd, pin, REASON_FEATURE, 0);

	int result = REAL(fcntl)(fd, command, argument);

	if (command == F_SETFL && result == 0)
		with_stream(fd, reread, 0, 0);
	return result;
}

static long count_unread(struct stream *stream, long otherwise)
{
	struct snapshot snapshot;

	if (!claim_briefly(stream))
		return 0;
	if (!stream_is_engaged(stream))
		return otherwise;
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
	return stream_is_engaged(stream) ? (long)session_unread(&stream->session, stream->route[RX]) : otherwise;
}

static bool is_harmless_request(unsigned long request)
{
	return request == FIONBIO || request == FIONREAD || request == FIOCLEX || request == FIONCLEX ||
	       request == SIOCOUTQ || request == TCGETS || request == TIOCGWINSZ || request >> 8 == IOCTL_TYPE_SOCKET;
}

int engine_ioctl(int fd, unsigned long request, void *argument)
{
	unsigned known = request;

	if (unlikely(hidden_is(fd)) && !guard.depth)
		return libc_result(-EBADF);
	if (!is_harmless_request(known))
		with_stream(fd, pin, REASON_FEATURE, 0);
	if (known == FIONREAD && argument) {
		int unread = with_stream(fd, count_unread, -1, -1);

		if (unread >= 0)
			return libc_result(io_put(argument, &unread, sizeof unread));
	}

	int result = REAL(ioctl)(fd, request, argument);

	if (known == FIONBIO && result == 0)
		with_stream(fd, reread, 0, 0);
	if ((known == SIOCOUTQ || known == SIOCOUTQNSD) && result == 0)
		*(int *)argument += with_stream(fd, count_queued, 0, 0);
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
	case TCP_FASTOPEN:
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

static long get_own(struct stream *stream, long name)
{
	stream_step(stream);
	if (name == FABSOCK_OPTION_PATH)
		return stream_is_steady(stream, TX) ? settings.transports[stream->attachment.transport].path
						    : PATH_KERNEL;
	if (name == FABSOCK_OPTION_WINDOW && stream->session.link)
		return stream->session.link->window;
	if (name == FABSOCK_OPTION_WINDOW)
		return stream->policy.largest_window ?: LINK_WINDOW;
	if (name == FABSOCK_OPTION_SENDS || name == FABSOCK_OPTION_RECEIVES)
		return name == FABSOCK_OPTION_SENDS ? stream->policy.limits.sends : stream->policy.limits.receives;
	if (name == FABSOCK_OPTION_INLINE)
		return stream->policy.limits.inline_size;
	return name == FABSOCK_OPTION_REASON ? (long)stream->policy.reason : -1;
}

static long hand_back(struct stream *stream, long unused)
{
	stream_hand_back(stream, REASON_REQUESTED, URGENCY_GENTLE);
	return unused;
}

static long hurry(struct stream *stream, long unused)
{
	stream->policy.eager = true;
	stream->policy.retry_at = stream->policy.failures = 0;
	if (stream->phase == PHASE_COLD && !stream->policy.pin)
		stream->busy_at = 0;
	return unused;
}

static long set_window(struct stream *stream, long wish)
{
	stream->policy.largest_window = LINK_SMALLEST_WINDOW;
	while (stream->policy.largest_window < wish && stream->policy.largest_window < LINK_WINDOW)
		stream->policy.largest_window *= 2;
	return 0;
}

static long set_sends(struct stream *stream, long wish)
{
	stream->policy.limits.sends = least(most(wish, LINK_SHORTEST_QUEUE), LINK_SENDS);
	return 0;
}

static long set_receives(struct stream *stream, long wish)
{
	stream->policy.limits.receives = least(most(wish, LINK_SHORTEST_QUEUE), LINK_RECEIVES);
	return 0;
}

static long set_inline(struct stream *stream, long wish)
{
	stream->policy.limits.inline_size = least(wish, UINT16_MAX);
	return 0;
}

static long set_own(int fd, int name, int value)
{
	if (name == FABSOCK_OPTION_HAND_BACK)
		return with_stream(fd, hand_back, 0, -ENOPROTOOPT);
	if (name == FABSOCK_OPTION_WINDOW)
		return value <= 0 ? -EINVAL : with_stream(fd, set_window, value, -ENOPROTOOPT);
	if (name == FABSOCK_OPTION_SENDS || name == FABSOCK_OPTION_RECEIVES)
		return with_stream(fd, name == FABSOCK_OPTION_SENDS ? set_sends : set_receives, value, -ENOPROTOOPT);
	if (name == FABSOCK_OPTION_INLINE)
		return with_stream(fd, set_inline, value, -ENOPROTOOPT);
	if (name != FABSOCK_OPTION_UPGRADE || with_stream(fd, hurry, 0, -1))
		return -ENOPROTOOPT;

	struct sock *sock = as_sock(table_find(fd));

	if (sock && anchor_state(fd) == TCP_ESTABLISHED)
		stream_become_busy(&sock->stream, sock->stream.kernel_calls);
	return 0;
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
static long follow_option(struct stream *stream, long unused)
{
	if (!stream_is_engaged(stream))
		return unused;
	stream_read_options(stream);
	stream_post(stream);
	if (anchor_fitting_window(stream->anchor.fd) < stream->session.link->window)
		stream_hand_back(stream, REASON_UPGRADING, URGENCY_GENTLE);
	return unused;
}

static long follow_send_buffer(struct stream *stream, long unused)
{
	stream->overflow = (struct overflow){ .chosen = true };
	return follow_option(stream, unused);
}

static void follow_timeout(struct stream *stream, enum direction direction, bool negative)
{
	bool changed = negative != (share_overdue(&stream->share) >> direction & 1);

	if (changed)
		share_set_overdue(&stream->share, direction, negative);
	/* The connections in a listener's queue keep what they have, and accept could not tell them from later ones. */
	if (changed && anchor_state(stream->anchor.fd) == TCP_LISTEN && anchor_poll(stream->anchor.fd) & POLLIN)
		stream_pin(stream, REASON_FEATURE);
	follow_option(stream, 0);
}

static long follow_receive_timeout(struct stream *stream, long negative)
{
	follow_timeout(stream, RX, negative);
	return 0;
}

static long follow_send_timeout(struct stream *stream, long negative)
{
	follow_timeout(stream, TX, negative);
	return 0;
}

static long follow_cork(struct stream *stream, long on)
{
	stream->session.corked = on;
	if (!on)
		cork_push(stream);
	return 0;
}

static bool selects_route(int level, int name)
{
	if (level == SOL_SOCKET)
		return name == SO_MARK || name == SO_BINDTODEVICE;
	return (level == IPPROTO_IP && name == IP_TOS) || (level == IPPROTO_IPV6 && name == IPV6_TCLASS);
}

static long follow_route(struct stream *stream, long unused)
{
	const struct peer *peer = stream_is_engaged(stream) ? stream->attachment.peer : NULL;

	if (peer && peer_is_remote(peer) &&
	    route_check_side(stream->anchor.fd, &stream->anchor.tuple, stream->anchor.connector, 0))
		stream_hand_back(stream, REASON_ROUTE, URGENCY_FORCED);
	return unused;
}

/* The kernel has taken the value, so it can be read. A timeout begins with its seconds. */
static void follow(int fd, int level, int name, const void *value)
{
	int64_t seconds;
	int on;

	if (level == IPPROTO_TCP && name == TCP_CORK) {
		memcpy(&on, value, sizeof on);
		with_stream(fd, follow_cork, on, 0);
	} else if (selects_route(level, name)) {
		with_stream(fd, follow_route, 0, 0);
	} else if (level == IPPROTO_TCP && (name == TCP_USER_TIMEOUT || name == TCP_INQ)) {
		with_stream(fd, follow_option, 0, 0);
	} else if (level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE)) {
		with_stream(fd, follow_send_buffer, 0, 0);
	} else if (level == SOL_SOCKET && (name == SO_RCVTIMEO || name == SO_RCVTIMEO_NEW)) {
		memcpy(&seconds, value, sizeof seconds);
		with_stream(fd, follow_receive_timeout, seconds < 0, 0);
	} else if (level == SOL_SOCKET && (name == SO_SNDTIMEO || name == SO_SNDTIMEO_NEW)) {
		memcpy(&seconds, value, sizeof seconds);
		with_stream(fd, follow_send_timeout, seconds < 0, 0);
	}
}

struct option_call {
	int fd, level, name;
	void *value;
	socklen_t *length;
	bool setting;
	long result;
};

static long call_unborrowed(struct stream *stream, long pointer)
{
	struct option_call *call = (struct option_call *)pointer;

	if (call->setting)
		call->result = borrowed_set(stream, call->fd, call->level, call->name, call->value, *call->length);
	else
		call->result = borrowed_get(stream, call->fd, call->level, call->name, call->value, call->length);
	if (!call->setting && !call->result && call->level == IPPROTO_TCP && call->name == TCP_INFO)
		counters_add_link(stream, call->value, *call->length);
	if (call->setting && !call->result && call->level == IPPROTO_TCP && call->name == TCP_NODELAY &&
	    memcmp(call->value, &(int){ 0 }, sizeof(int)) != 0)
		cork_push(stream);
	return true;
}

int engine_setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	if (!as_sock(table_find(fd)))
		return REAL(setsockopt)(fd, level, name, value, length);
	if (level == SOL_FABSOCK) {
		int number = 0;

		if (value && length >= sizeof number)
			memcpy(&number, value, sizeof number);
		return libc_result(set_own(fd, name, number));
	}
	if (level == IPPROTO_TCP && name == TCP_SAVE_SYN && probe_is_wanted())
		return syn_filter_set_option(fd, value, length);
	if (!is_harmless_option(level, name, value, length) && !has_value(fd, level, name, value, length))
		with_stream(fd, pin, REASON_FEATURE, 0);

	struct option_call call = { fd, level, name, (void *)value, &length, .setting = true };
	int result = borrowed_is(level, name) && with_stream(fd, call_unborrowed, (long)&call, 0)
			     ? libc_result(call.result)
			     : REAL(setsockopt)(fd, level, name, value, length);

	if (result == 0)
		follow(fd, level, name, value);
	return result;
}

/* The error of lost bytes is kept for the reader; the anchor has its own. */
static long take_error(struct stream *stream, long none)
{
	stream_step(stream);
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_RAN_INTO_BREAK });

	int error = stream->session.epoch.error;

	if (!stream_is_engaged(stream) || !error || epoch_is_broken(&stream->session.epoch))
		return none;
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_ERROR_TAKEN });
	return error;
}

int engine_getsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	struct sock *sock = as_sock(table_find(fd));
	int own = -1;

	if (sock && level == IPPROTO_TCP && (name == TCP_SAVE_SYN || name == TCP_SAVED_SYN) && probe_is_wanted())
		return syn_filter_get_option(fd, name, value, length);
	/* A test that waits for an upgrade makes no other call. */
	if (CHECKED_BUILD && sock && level == SOL_FABSOCK && sock->stream.shortcut.forced_looks)
		stream_become_busy(&sock->stream, sock->stream.kernel_calls);
	if (sock && level == IPPROTO_TCP && name == TCP_ZEROCOPY_RECEIVE)
		with_stream(fd, pin, REASON_FEATURE, 0);
	if (sock && (borrowed_is(level, name) || (level == IPPROTO_TCP && name == TCP_INFO))) {
		struct option_call call = { fd, level, name, value, length, .setting = false };

		if (with_stream(fd, call_unborrowed, (long)&call, 0))
			return libc_result(call.result);
	}

	bool error_is_ours = sock && level == SOL_SOCKET && name == SO_ERROR && sock->stream.kernel_calls & CALLS_SLOW;

	if (sock && (error_is_ours || level == SOL_FABSOCK) && io_can_read(length, sizeof *length) &&
	    *length >= sizeof own)
		own = error_is_ours ? with_stream(fd, take_error, -1, -1) : with_stream(fd, get_own, name, -1);
	if (own < 0)
		return REAL(getsockopt)(fd, level, name, value, length);
	return libc_result(io_put(value, &own, sizeof own)
				   ?: io_put(length, &(socklen_t){ sizeof own }, sizeof *length));
}
