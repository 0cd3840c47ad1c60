#include <errno.h>
#include <fcntl.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

/* Loopback needs microseconds, unless a firewall is in the way. */
static const uint64_t LOOPBACK_PATIENCE = 100 * MILLISECOND;

union name {
	struct sockaddr any;
	struct sockaddr_in6 six; /* the port lies where IPv4 has it */
};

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

static bool feed(int feeder, const uint8_t *bytes, size_t length)
{
	for (size_t sent = 0; sent < length;) {
		long more = anchor_replay(feeder, bytes + sent, length - sent, false);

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

void anchor_refill(int fd, const uint8_t *bytes, size_t length, bool clean, const int *minimum_hops)
{
	struct tuple tuple;
	bool same_address = anchor_identify(fd, &tuple) && IN6_ARE_ADDR_EQUAL(&tuple.local, &tuple.peer);
	union name name;
	int listener = listen_beside(fd, &name), feeder = -1;

	if (listener >= 0 && anchor_disconnect(fd)) {
		if (minimum_hops)
			anchor_unfence(fd, minimum_hops);
		make_room(fd, length);
		feeder = reconnect(fd, listener, &name);
	}
	if (feeder < 0)
		anchor_abort(fd, false);
	else if (!(clean &= feed(feeder, bytes, length)) || !same_address)
		finish_feeding(fd, feeder, length, clean);
	hidden_close(&feeder);
	hidden_close(&listener);
}
