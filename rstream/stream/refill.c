#include "rstream/stream/refill.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/stream/actions.h"

/* Loopback needs microseconds, unless a firewall is in the way. */
static const uint64_t LOOPBACK_PATIENCE = 100 * MILLISECOND;

struct remains {
	uint8_t *bytes;
	size_t length, size;
};

union name {
	struct sockaddr any;
	struct sockaddr_in6 six; /* the port lies where IPv4 has it */
};

static void take_from_anchor(int fd, struct remains *remains, uint64_t limit)
{
	size_t length = least(least(limit, remains->size - remains->length), anchor_unread(fd));
	long taken = length ? sys(recvfrom, fd, remains->bytes + remains->length, length, MSG_DONTWAIT, NULL, NULL) : 0;

	remains->length += taken > 0 ? taken : 0;
}

static void take_from_link(struct link *link, struct remains *remains)
{
	for (size_t length; (length = link_unread(link)); link->consumed += length) {
		const uint8_t *span = link_rx_span(link, link->consumed, &length);

		memcpy(remains->bytes + remains->length, span, length);
		remains->length += length;
	}
}

/* All that is certain, in its order. False when bytes are missing. */
static bool gather(struct stream *stream, struct remains *remains)
{
	const struct epoch *epoch = &stream->epoch;
	struct read_plan plan = stream_plan(stream);
	bool before_start = plan.source == READ_ANCHOR && plan.limit != UINT64_MAX;

	remains->size = anchor_unread(stream->anchor.fd) + link_unread(stream->link) + 1;
	remains->bytes = pages_get(remains->size);
	if (!remains->bytes)
		return false;
	if (plan.source == READ_ANCHOR)
		take_from_anchor(stream->anchor.fd, remains,
				 least(plan.limit, remains->size - 1 - link_unread(stream->link)));
	/* After an escape, somebody else may have read some of those. */
	if (before_start && remains->length < plan.limit && !epoch->escape)
		return false;
	if (before_start || plan.source == READ_LINK)
		take_from_link(stream->link, remains);
	if (epoch->rx >= RX_SALVAGING && !epoch_is_broken(epoch))
		take_from_anchor(stream->anchor.fd, remains, UINT64_MAX);
	return true;
}

/* On the anchor's own address, which needs no loopback interface to be named. */
static int listen_beside(int fd, union name *name)
{
	socklen_t length = sizeof *name;

	if (sys(getsockname, fd, name, &length))
		return -1;
	name->six.sin6_port = 0;

	int listener = HIDDEN(sys(socket, name->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));

	if (name->any.sa_family == AF_INET6)
		sys(setsockopt, listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int));
	if (sys(bind, listener, name, length) || sys(listen, listener, 1) || sys(getsockname, listener, name, &length))
		hidden_close(&listener);
	return listener;
}

static bool await(int fd, short events)
{
	struct timespec patience = clock_timespec(LOOPBACK_PATIENCE);

	return sys(ppoll, (&(struct pollfd){ fd, events, 0 }), 1, &patience, NULL, 0) > 0;
}

static bool are_connected(int one, int other)
{
	struct tuple ours, theirs;

	return anchor_identify(one, &ours) && anchor_identify(other, &theirs) && ours.local_port == theirs.peer_port &&
	       IN6_ARE_ADDR_EQUAL(&ours.local, &theirs.peer);
}

/* Returns the anchor's new peer, or a negative number. */
static int reconnect(int fd, int listener, const union name *name)
{
	long flags = sys(fcntl, fd, F_GETFL);
	int feeder = -1;

	sys(fcntl, fd, F_SETFL, flags | O_NONBLOCK);
	sys(connect, fd, name, sizeof *name);
	if (await(listener, POLLIN))
		feeder = HIDDEN(sys(accept4, listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
	/* This one only completes the first. */
	sys(connect, fd, name, sizeof *name);
	sys(fcntl, fd, F_SETFL, flags);
	if (feeder >= 0 && !are_connected(fd, feeder))
		hidden_close(&feeder);
	return feeder;
}

static bool feed(int feeder, const struct remains *remains)
{
	for (size_t sent = 0; sent < remains->length;) {
		long more = anchor_replay(feeder, remains->bytes + sent, remains->length - sent);

		if (more < 0 && (more != -EAGAIN || !await(feeder, POLLOUT)))
			return false;
		sent += more > 0 ? more : 0;
	}
	return true;
}

/* A reset would drop what the feeder has yet to send, so the anchor must have room for it all. */
static void make_room(int fd, size_t length)
{
	int size = 0;

	sys(getsockopt, fd, SOL_SOCKET, SO_RCVBUF, &size, &(socklen_t){ sizeof size });
	if ((size_t)size < 4 * length)
		sys(setsockopt, fd, SOL_SOCKET, SO_RCVBUF, &(int){ least(2 * length, INT32_MAX) }, sizeof(int));
}

static void await_arrival(int fd, size_t length)
{
	for (uint64_t deadline = clock_now() + LOOPBACK_PATIENCE; anchor_unread(fd) < length && clock_left(deadline);)
		sys(nanosleep, &(struct timespec){ .tv_nsec = 100 * MICROSECOND }, NULL);
}

bool refill_anchor(struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	unsigned events = anchor_poll(stream->anchor.fd);
	bool whole = !epoch_is_broken(epoch) && !epoch->error && !(events & POLLERR);

	/* A killed process's FIN may be a moment behind the end of its channel. A relative of it may never send one. */
	if (whole && !(events & POLLRDHUP) && !epoch->patience)
		return false;

	struct remains remains = { 0 };
	union name name;
	int listener = listen_beside(stream->anchor.fd, &name), feeder = -1;
	bool clean = gather(stream, &remains) && whole && events & POLLRDHUP;

	if (listener >= 0) {
		anchor_disconnect(stream->anchor.fd);
		make_room(stream->anchor.fd, remains.length);
		feeder = reconnect(stream->anchor.fd, listener, &name);
	}
	if (feeder < 0) {
		anchor_abort(stream->anchor.fd, false);
	} else if (!feed(feeder, &remains) || !clean) {
		await_arrival(stream->anchor.fd, remains.length);
		anchor_set_linger(feeder, (struct linger){ .l_onoff = 1 });
	}
	hidden_close(&feeder);
	hidden_close(&listener);
	pages_put(remains.bytes, remains.size);
	if (epoch->done.shutdowns & 1 << TX)
		sys(shutdown, stream->anchor.fd, SHUT_WR);
	return true;
}
