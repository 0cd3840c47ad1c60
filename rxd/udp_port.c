/* A port on a UDP socket, with batched system calls and segmentation offload in both directions. */
#include "rxd/session.h"
#include "util/base/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

#include <linux/errqueue.h>
#include <netinet/udp.h>
#include <sys/epoll.h>

/* glibc 2.28 lacks these. A kernel that does too refuses them. */
#ifndef UDP_SEGMENT
#define UDP_SEGMENT 103
#endif
#ifndef UDP_GRO
#define UDP_GRO 104
#endif

enum {
	RECEIVE_BATCH = 8,
	RECEIVE_SIZE = 65536,
	OFFLOAD_PACKETS = 64,
	BOUNCE_ROUNDS = 64,
	CAPACITY_LIMIT = 2 << 20,
};

union udp_control {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int))];
};

/* One set serves all of a fabric's sockets. */
struct udp_buffers {
	struct mmsghdr messages[RECEIVE_BATCH];
	struct iovec parts[RECEIVE_BATCH];
	union inet_address sources[RECEIVE_BATCH];
	union udp_control controls[RECEIVE_BATCH];
	uint8_t bytes[RECEIVE_BATCH][RECEIVE_SIZE];
};

struct udp_port {
	struct rxd_port port;
	struct fd_watch watch;
	bool offloads;
	bool was_empty; /* then one packet is all that is likely, and asking for more would cost time */
};

static void prepare(struct udp_buffers *buffers, int i)
{
	buffers->parts[i] = (struct iovec){ buffers->bytes[i], RECEIVE_SIZE };
	buffers->messages[i].msg_hdr = (struct msghdr){ .msg_name = &buffers->sources[i],
							.msg_namelen = sizeof(union inet_address),
							.msg_iov = &buffers->parts[i],
							.msg_iovlen = 1,
							.msg_control = &buffers->controls[i],
							.msg_controllen = sizeof(union udp_control) };
}

/* The kernel may have joined packets of one size. */
static void take_message(struct rxd_port *port, struct msghdr *message, size_t length, uint64_t now)
{
	const struct cmsghdr *control = CMSG_FIRSTHDR(message);
	const uint8_t *bytes = message->msg_iov->iov_base;
	union inet_address source;
	int size = 0;

	if (control && control->cmsg_level == SOL_UDP && control->cmsg_type == UDP_GRO)
		memcpy(&size, CMSG_DATA(control), sizeof(size));
	if (!address_import(&source, message->msg_name, message->msg_namelen))
		return;
	for (size_t at = 0, step = size > 0 ? (size_t)size : length; at < length; at += step)
		session_receive(port, &source, bytes + at, smaller(step, length - at), now);
}

/* Returns whether the socket is empty. */
static bool receive_batch(struct udp_port *udp)
{
	struct udp_buffers *buffers = udp->port.network->buffers;
	int wanted = udp->was_empty ? 1 : RECEIVE_BATCH;
	int count = recvmmsg(udp->watch.fd, buffers->messages, wanted, MSG_DONTWAIT, NULL);
	uint64_t now = count > 0 ? loop_now() : 0;

	udp->was_empty = count < 0;
	if (count < 0)
		return errno == EAGAIN;
	for (int i = 0; i < count; i++) {
		take_message(&udp->port, &buffers->messages[i].msg_hdr, buffers->messages[i].msg_len, now);
		prepare(buffers, i);
	}
	return count < wanted;
}

/* Only "port unreachable" is final. Other errors pass, or run into the retry limit. */
static bool take_bounce(struct udp_port *udp)
{
	uint8_t bytes[PACKET_HEADER_SIZE + GREETING_SIZE];
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(struct sock_extended_err) + sizeof(union inet_address))];
	} control;
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, sizeof(bytes) },
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	ssize_t length = recvmsg(udp->watch.fd, &message, MSG_ERRQUEUE | MSG_DONTWAIT);
	struct sock_extended_err error = { 0 };

	if (length < 0)
		return false;
	if (message.msg_controllen >= CMSG_LEN(sizeof(error)))
		memcpy(&error, CMSG_DATA(&control.header), sizeof(error));
	if (error.ee_errno == ECONNREFUSED)
		session_bounced(&udp->port, bytes, length);
	return true;
}

/* What a peer sent before it went away is read before the news that it has. */
static void ready(struct fd_watch *watch, uint32_t events)
{
	struct udp_port *udp = owner_of(watch, struct udp_port, watch);
	bool empty = receive_batch(udp);

	if (!(events & EPOLLERR))
		return;
	for (int i = 0; i < BOUNCE_ROUNDS && !empty; i++)
		empty = receive_batch(udp);
	for (int i = 0; i < BOUNCE_ROUNDS && take_bounce(udp); i++)
		continue;
}

/* How many packets can go as one: all of one size, but for a shorter last. */
static unsigned run_length(const struct iovec *packets, unsigned count, size_t packet_size)
{
	size_t size = packets->iov_len, total = size;
	unsigned run = 1;

	while (size <= packet_size && run < smaller(count, OFFLOAD_PACKETS) && packets[run - 1].iov_len == size &&
	       packets[run].iov_len <= size && total + packets[run].iov_len <= OFFLOAD_BYTES)
		total += packets[run++].iov_len;
	return run;
}

static void describe_run(struct msghdr *message, union udp_control *control, struct rxd_route *route,
			 const struct iovec *packets, unsigned run)
{
	uint16_t size = packets->iov_len;

	*message = (struct msghdr){ .msg_name = &route->peer,
				    .msg_namelen = address_length(&route->peer),
				    .msg_iov = (struct iovec *)packets,
				    .msg_iovlen = run };
	if (run == 1)
		return;
	memset(control, 0, sizeof(*control));
	control->header.cmsg_len = CMSG_LEN(sizeof(size));
	control->header.cmsg_level = SOL_UDP;
	control->header.cmsg_type = UDP_SEGMENT;
	memcpy(CMSG_DATA(&control->header), &size, sizeof(size));
	message->msg_control = control;
	message->msg_controllen = CMSG_SPACE(sizeof(size));
}

/* Returns how many packets went, or a negative errno; `first_run` is how many the first message held. */
static int send_some(struct udp_port *udp, struct rxd_route *route, const struct iovec *packets, unsigned count,
		     unsigned *first_run)
{
	struct mmsghdr messages[SEND_BATCH];
	union udp_control controls[SEND_BATCH];
	unsigned runs = 0, at = 0;
	int sent, total = 0;

	do {
		unsigned run = udp->offloads ? run_length(packets + at, count - at, route->packet_size) : 1;

		describe_run(&messages[runs].msg_hdr, &controls[runs], route, packets + at, run);
		runs++;
		at += run;
	} while (at < count);
	*first_run = messages->msg_hdr.msg_iovlen;
	sent = sendmmsg(udp->watch.fd, messages, runs, MSG_NOSIGNAL);
	if (sent <= 0)
		return -errno;
	for (unsigned i = 0; i < runs && i < (unsigned)sent; i++)
		total += messages[i].msg_hdr.msg_iovlen;
	return total;
}

/* Either the path has become narrower, or its device cannot offload. */
static void give_up_run(struct udp_port *udp, struct rxd_route *route, int error)
{
	size_t size = port_path_size(&route->peer, NULL);

	if (size < route->packet_size)
		route->packet_size = size;
	else if (error != -EMSGSIZE)
		udp->offloads = false;
}

/* An error may be left over from a packet to another peer, so each message gets a second try. */
static void send_packets(struct rxd_port *port, struct rxd_route *route, const struct iovec *packets, unsigned count)
{
	struct udp_port *udp = owner_of(port, struct udp_port, port);
	bool retried = false;

	while (count) {
		unsigned run;
		int sent = send_some(udp, route, packets, count, &run);

		if (sent == -EAGAIN)
			return;
		if (run > 1 && (sent == -EMSGSIZE || sent == -EINVAL || sent == -EIO))
			give_up_run(udp, route, sent);
		retried = sent < 0 && sent != -EPERM && sent != -ENOBUFS && !retried;
		if (retried)
			continue;
		packets += sent > 0 ? (unsigned)sent : run;
		count -= sent > 0 ? (unsigned)sent : run;
	}
}

static int open_route(struct rxd_port *port, struct rxd_route *route, union inet_address *local)
{
	if (route->peer.any.sa_family != port->local.any.sa_family)
		return -EAFNOSUPPORT;
	route->packet_size = local ? port_path_size(&route->peer, local) : PACKET_SIZE_MINIMUM;
	return 0;
}

static void close_route(struct rxd_port *port, struct rxd_route *route)
{
	(void)port;
	(void)route;
}

static void close_port(struct rxd_port *port)
{
	struct udp_port *udp = owner_of(port, struct udp_port, port);

	loop_close_watch(port->network->network.loop, &udp->watch);
	free(udp);
}

static const struct port_ops port_ops = { open_route, close_route, send_packets, close_port };

static bool need_buffers(struct rxd_network *network)
{
	if (network->buffers)
		return true;
	network->buffers = heap_take(&network->heap, sizeof(*network->buffers));
	for (int i = 0; network->buffers && i < RECEIVE_BATCH; i++)
		prepare(network->buffers, i);
	return network->buffers;
}

/* One peer may fill half of the receive buffer. */
static void configure(struct udp_port *udp)
{
	int fd = udp->watch.fd, buffer = 0;
	socklen_t length = sizeof(buffer);

	socket_set(fd, IPPROTO_IP, IP_RECVERR, 1);
	if (udp->port.local.any.sa_family == AF_INET6)
		socket_set(fd, IPPROTO_IPV6, IPV6_RECVERR, 1);
	socket_set(fd, SOL_UDP, UDP_GRO, 1);
	udp->offloads = !socket_set(fd, SOL_UDP, UDP_SEGMENT, 0);
	getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer, &length);
	udp->port.capacity = smaller(buffer / 2, CAPACITY_LIMIT);
}

int udp_port_open(struct rxd_network *network, const union inet_address *local, struct rxd_port **result)
{
	struct udp_port *udp = need_buffers(network) ? calloc(1, sizeof(*udp)) : NULL;
	int error;

	if (!udp)
		return -ENOMEM;
	udp->port = (struct rxd_port){ .ops = &port_ops, .network = network, .local = *local };
	udp->watch = (struct fd_watch){ .ready = ready, .guessable = true };
	error = socket_watch_datagrams(network->network.loop, &udp->watch, &udp->port.local);
	if (error) {
		free(udp);
		return error;
	}
	configure(udp);
	*result = &udp->port;
	return 0;
}
