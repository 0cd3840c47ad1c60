#include "rstream/stream/refill.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/base/sys.h"
#include "rstream/stream/actions.h"
#include "util/payload_copy.h"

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

		payload_copy(remains->bytes + remains->length, span, length);
		remains->length += length;
	}
}

static bool reserve(int fd, const struct link *link, struct remains *remains)
{
	remains->size = anchor_unread(fd) + link_unread(link) + 1;
	remains->bytes = secret_pages_get(remains->size);
	return remains->bytes;
}

/* All that is certain, in its order. False when bytes are missing. */
static bool gather(struct stream *stream, struct remains *remains)
{
	const struct epoch *epoch = &stream->epoch;
	struct read_plan plan = stream_plan(stream);
	bool before_start = plan.source == READ_ANCHOR && plan.limit != UINT64_MAX;

	if (!reserve(stream->anchor.fd, stream->link, remains))
		return false;
	if (plan.source == READ_ANCHOR)
		take_from_anchor(stream->anchor.fd, remains,
				 least(plan.limit, remains->size - 1 - link_unread(stream->link)));
	if (before_start && remains->length < plan.limit)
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
		long more = anchor_replay(feeder, remains->bytes + sent, remains->length - sent, false);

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

/* After its FIN, the feeder's reset leaves the bytes and their clean end, and takes only the false peer's name away. */
static void finish_feeding(int fd, int feeder, size_t length, bool clean)
{
	await_arrival(fd, length);
	if (clean && (sys(shutdown, feeder, SHUT_WR) || !await(fd, POLLRDHUP)))
		clean = false;
	anchor_disconnect(feeder);
	if (clean && await(fd, 0))
		anchor_take_error(fd);
}

static void refill(int fd, struct remains *remains, bool clean, const int *minimum_hops)
{
	struct tuple tuple;
	bool same_address = anchor_identify(fd, &tuple) && IN6_ARE_ADDR_EQUAL(&tuple.local, &tuple.peer);
	union name name;
	int listener = listen_beside(fd, &name), feeder = -1;

	if (listener >= 0 && anchor_disconnect(fd)) {
		if (minimum_hops)
			anchor_unfence(fd, minimum_hops);
		make_room(fd, remains->length);
		feeder = reconnect(fd, listener, &name);
	}
	if (feeder < 0)
		anchor_abort(fd, false);
	else if (!(clean &= feed(feeder, remains)) || !same_address)
		finish_feeding(fd, feeder, remains->length, clean);
	hidden_close(&feeder);
	hidden_close(&listener);
	pages_put(remains->bytes, remains->size);
}

void refill_fenced(int fd, struct link *link, uint64_t start, const int minimum_hops[2])
{
	struct remains remains = { 0 };
	uint64_t received;

	if (reserve(fd, link, &remains)) {
		take_from_anchor(fd, &remains, remains.size - 1 - link_unread(link));
		if (anchor_count_received(fd, &received) && received == start)
			take_from_link(link, &remains);
	}
	refill(fd, &remains, false, minimum_hops);
}

bool refill_anchor(struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	int fd = stream->anchor.fd;
	unsigned events = anchor_poll(fd);
	bool whole = !epoch_is_broken(epoch) && !epoch->error && !(events & POLLERR);
	struct remains remains = { 0 };

	/* A killed process's FIN may be a moment behind the end of its channel. A relative of it may never send one. */
	if (whole && !(events & POLLRDHUP) && !epoch->patience)
		return false;
	stream->anchor.refilled = true;
	if (epoch->done.fence)
		refill_fenced(fd, stream->link, epoch->theirs.start, stream->attachment.minimum_hops);
	else
		refill(fd, &remains, gather(stream, &remains) && whole && events & POLLRDHUP, NULL);
	if (epoch->done.shutdowns & 1 << TX)
		sys(shutdown, fd, SHUT_WR);
	return true;
}
