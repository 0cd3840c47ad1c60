#include "sockets_prov/sockets.h"

#include "util/base/socket.h"
#include "util/provider_controls.h"
#include "util/tcp_info.h"

#include <errno.h>
#include <limits.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#ifndef SO_BUF_LOCK
#define SO_BUF_LOCK 72
#endif

enum {
	READ_ROUNDS = 16, /* then the other connections have their turn */
	BULK_STAGING = 1024, /* enough for a header, so that little of a large payload is copied twice */
	FIRST_SEND_BUFFER = 1 << 20,
	FAR_MICROSECONDS = 300,
};

struct tcp_channel {
	struct transport_channel channel;
	struct sockets_network *network;
	struct fd_watch watch;
	bool wants_room, ended;
	bool behind; /* the last send left bytes over */
	bool cannot_send, never_in_order;
	int send_error;
};

static struct tcp_channel *from_channel(struct transport_channel *channel)
{
	return owner_of(channel, struct tcp_channel, channel);
}

static void end(struct tcp_channel *tcp, int error)
{
	tcp->ended = true;
	channel_ended(&tcp->channel, error ? error : tcp->send_error);
}

static void update_watch(struct tcp_channel *tcp)
{
	uint32_t events = (tcp->channel.paused ? 0 : EPOLLIN) | (tcp->wants_room ? EPOLLOUT : 0);
	int error = loop_watch(tcp->network->network.loop, &tcp->watch, events);

	if (error)
		end(tcp, error);
}

static ssize_t write_parts(int fd, const struct iovec *parts, unsigned count, int flags)
{
	struct msghdr message = { .msg_iov = (struct iovec *)parts, .msg_iovlen = count };

	if (count == 1)
		return send(fd, parts->iov_base, parts->iov_len, flags);
	return sendmsg(fd, &message, flags);
}

static void reset_at_close(struct tcp_channel *tcp, bool wanted)
{
	setsockopt(tcp->watch.fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = wanted }, sizeof(struct linger));
}

/* This overrides the cork, for what the socket holds now. */
static void push(struct tcp_channel *tcp)
{
	socket_set(tcp->watch.fd, IPPROTO_TCP, TCP_NODELAY, 1);
}

static void watch_for_room(struct tcp_channel *tcp)
{
	tcp->wants_room = true;
	update_watch(tcp);
}

/* After a broken pipe there may still be bytes to read, so the reading side reports the end, unless it is paused. */
static ssize_t send_parts(struct transport_channel *channel, const struct iovec *parts, unsigned count)
{
	struct tcp_channel *tcp = from_channel(channel);
	ssize_t sent = write_parts(tcp->watch.fd, parts, count, MSG_NOSIGNAL | (channel->more ? MSG_MORE : 0));
	size_t length = 0;

	if (sent < 0 && errno != EAGAIN && errno != EINTR) {
		tcp->cannot_send = true;
		if (channel->paused || (errno != EPIPE && errno != ECONNRESET))
			return -errno;
		if (errno == ECONNRESET)
			tcp->send_error = -errno;
	}
	for (unsigned i = 0; i < count; i++)
		length += parts[i].iov_len;

	bool behind = sent < 0 || (size_t)sent < length;

	if (behind)
		watch_for_room(tcp);
	/* A kernel that is short of memory takes less than it had room for. A death must then show as an error. */
	if (channel->writes_through && behind != tcp->behind)
		reset_at_close(tcp, behind || tcp->never_in_order);
	tcp->behind = behind;
	if (channel->writes_through && !channel->more)
		push(tcp);
	return larger(sent, 0);
}

/* Returns whether there may be more. */
static bool read_once(struct tcp_channel *tcp)
{
	const struct vector *destination = channel_destination(&tcp->channel);
	struct iovec parts[VECTOR_LIMIT + 1];
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 1 };
	uint8_t *staging = tcp->network->staging;
	size_t room = tcp->channel.bulk ? BULK_STAGING : STAGING_SIZE, direct = 0;
	ssize_t length;

	if (destination) {
		direct = destination->length;
		memcpy(parts, destination->parts, destination->count * sizeof(*parts));
		parts[destination->count] = (struct iovec){ staging, room };
		message.msg_iovlen += destination->count;
		length = recvmsg(tcp->watch.fd, &message, 0);
	} else {
		length = recv(tcp->watch.fd, staging, room, 0);
	}
	if (length <= 0) {
		if (!length || (errno != EAGAIN && errno != EINTR))
			end(tcp, length ? -errno : 0);
		return false;
	}
	if (direct)
		channel_filled(&tcp->channel, smaller((size_t)length, direct));
	if ((size_t)length > direct)
		channel_received(&tcp->channel, staging, length - direct);
	return (size_t)length == direct + room;
}

static void ready(struct fd_watch *watch, uint32_t events)
{
	struct tcp_channel *tcp = owner_of(watch, struct tcp_channel, watch);
	int rounds = events & (EPOLLIN | EPOLLERR | EPOLLHUP) ? READ_ROUNDS : 0;

	while (rounds-- && !tcp->channel.paused && !tcp->ended && read_once(tcp))
		continue;
	if (tcp->wants_room && events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) {
		tcp->wants_room = false;
		update_watch(tcp);
		channel_writable(&tcp->channel);
	}
}

static void pause_changed(struct transport_channel *channel)
{
	update_watch(from_channel(channel));
}

/* MSG_TRUNC writes nothing, but memory checkers expect a buffer all the same. */
static void discard_unread(int fd)
{
	uint8_t unused[4096];
	int left = 0;
	ssize_t taken = 0;

	for (ioctl(fd, FIONREAD, &left); left > 0; left -= taken) {
		taken = recv(fd, unused, sizeof(unused), MSG_TRUNC);
		if (taken <= 0)
			return;
	}
}

/* Closing with unread bytes would reset the connection, and throw away what we have sent but not delivered. */
static void close_channel(struct transport_channel *channel)
{
	struct tcp_channel *tcp = from_channel(channel);

	if (channel->writes_through)
		reset_at_close(tcp, true);
	else if (!tcp->ended)
		discard_unread(tcp->watch.fd);
	loop_close_watch(tcp->network->network.loop, &tcp->watch);
	free(tcp);
}

static int measure_room(struct tcp_channel *tcp, struct kernel_room *room)
{
	uint32_t memory[SK_MEMINFO_VARS];

	if (tcp->cannot_send || tcp->ended)
		return -EPIPE;
	if (getsockopt(tcp->watch.fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){ sizeof(memory) }))
		return -errno;
	room->size = memory[SK_MEMINFO_SNDBUF];
	room->free = tcp->behind ? 0 : room->size - smaller(room->size, memory[SK_MEMINFO_WMEM_QUEUED]);
	/* The socket does not count as writable now. The kernel enlarges its buffer only for one who waits for that. */
	if (room->free < room->size / 3)
		watch_for_room(tcp);
	return 0;
}

/*
 * BBR starts a timer for each packet, which on a short path costs more than the packet does. A connection that has
 * begun with BBR goes on doing so, and only Reno is sure to be allowed in its place.
 */
void tcp_put_off_pacing(struct transport_network *network, int fd)
{
	char name[16] = "";

	if (!network->paces_only_far)
		return;
	getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){ sizeof(name) - 1 });
	if (!strcmp(name, "bbr") && !setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno")))
		sockets_network_of(network)->prefers_bbr = true;
}

static void pace_if_far(struct tcp_channel *tcp)
{
	struct kernel_tcp_info info = { .shortest_round_trip = FAR_MICROSECONDS };

	getsockopt(tcp->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
	if (tcp->network->prefers_bbr && info.shortest_round_trip >= FAR_MICROSECONDS)
		setsockopt(tcp->watch.fd, IPPROTO_TCP, TCP_CONGESTION, "bbr", strlen("bbr"));
}

/* The buffer starts as large as a user may ask for, provided that the kernel can still enlarge it afterwards. */
static int begin_writing_through(struct tcp_channel *tcp)
{
	int fd = tcp->watch.fd, unlocked = 0;

	pace_if_far(tcp);
	/* MSG_MORE alone would let each acknowledgement push. */
	socket_set(fd, IPPROTO_TCP, TCP_CORK, 1);
	socket_set(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
	if (!setsockopt(fd, SOL_SOCKET, SO_BUF_LOCK, &unlocked, sizeof(unlocked))) {
		socket_set(fd, SOL_SOCKET, SO_SNDBUF, FIRST_SEND_BUFFER);
		socket_set(fd, SOL_SOCKET, SO_BUF_LOCK, unlocked);
	}
	return measure_room(tcp, &(struct kernel_room){ 0 });
}

static int control(struct transport_channel *channel, int command, void *argument)
{
	struct tcp_channel *tcp = from_channel(channel);

	switch (command) {
	case CONTROL_WRITE_THROUGH:
		return begin_writing_through(tcp);
	case CONTROL_PUSH:
		push(tcp);
		return 0;
	case CONTROL_ROOM:
		return measure_room(tcp, argument);
	case CONTROL_NEVER_END_IN_ORDER:
		tcp->never_in_order = true;
		reset_at_close(tcp, true);
		return 0;
	default:
		return -ENOSYS;
	}
}

static const struct channel_ops channel_ops = { send_parts, pause_changed, close_channel, control };

struct transport_channel *tcp_adopt(struct transport_network *network, int fd, const union inet_address *peer)
{
	struct tcp_channel *tcp = calloc(1, sizeof(*tcp));

	if (tcp) {
		tcp->channel = (struct transport_channel){ .ops = &channel_ops, .peer = *peer };
		tcp->network = sockets_network_of(network);
		tcp->watch = (struct fd_watch){ .ready = ready, .fd = fd, .guessable = true };
		socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
		if (!address_of_socket(&tcp->channel.local, fd) && !loop_watch(network->loop, &tcp->watch, EPOLLIN))
			return &tcp->channel;
	}
	free(tcp);
	close(fd);
	return NULL;
}

/* Without a port of its own, the socket leaves the choice to connect, which can use one port for many peers. */
static int open_socket(union inet_address local, const union inet_address *peer)
{
	int fd;

	if (address_port(&local))
		return socket_open_bound(SOCK_STREAM, &local);
	fd = socket(peer->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	if (local.any.sa_family && !address_is_wildcard(&local)) {
		socket_set(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
		if (bind(fd, &local.any, address_length(&local))) {
			int error = -errno;

			close(fd);
			return error;
		}
	}
	return fd;
}

/* Until the connection is made, sending would block; if that fails, reading says why. */
int tcp_connect(struct transport_network *network, const union inet_address *local, struct transport_listener *home,
		const union inet_address *peer, struct transport_channel **result)
{
	int fd = open_socket(*local, peer);

	(void)home;
	if (fd < 0)
		return fd;
	tcp_put_off_pacing(network, fd);
	if (connect(fd, &peer->any, address_length(peer)) && errno != EINPROGRESS) {
		int error = -errno;

		close(fd);
		return error;
	}
	*result = tcp_adopt(network, fd, peer);
	return *result ? 0 : -ENOMEM;
}
