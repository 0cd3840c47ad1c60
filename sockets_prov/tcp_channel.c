#include "sockets_prov/sockets.h"

#include "util/base/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
	READ_ROUNDS = 16, /* then the other connections have their turn */
	BULK_STAGING = 1024, /* enough for a header, so that little of a large payload is copied twice */
};

struct tcp_channel {
	struct transport_channel channel;
	struct sockets_network *network;
	struct fd_watch watch;
	bool wants_room, ended;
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

static ssize_t write_parts(int fd, const struct iovec *parts, unsigned count)
{
	struct msghdr message = { .msg_iov = (struct iovec *)parts, .msg_iovlen = count };

	if (count == 1)
		return send(fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL);
	return sendmsg(fd, &message, MSG_NOSIGNAL);
}

/* After a broken pipe there may still be bytes to read, so the reading side reports the end, unless it is paused. */
static ssize_t send_parts(struct transport_channel *channel, const struct iovec *parts, unsigned count)
{
	struct tcp_channel *tcp = from_channel(channel);
	ssize_t sent = write_parts(tcp->watch.fd, parts, count);
	size_t length = 0;

	if (sent < 0 && errno != EAGAIN && errno != EINTR) {
		if (channel->paused || (errno != EPIPE && errno != ECONNRESET))
			return -errno;
		if (errno == ECONNRESET)
			tcp->send_error = -errno;
	}
	for (unsigned i = 0; i < count; i++)
		length += parts[i].iov_len;
	if (sent < 0 || (size_t)sent < length) {
		tcp->wants_room = true;
		update_watch(tcp);
	}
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

	if (!tcp->ended)
		discard_unread(tcp->watch.fd);
	loop_close_watch(tcp->network->network.loop, &tcp->watch);
	free(tcp);
}

static const struct channel_ops channel_ops = { send_parts, pause_changed, close_channel };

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
	if (connect(fd, &peer->any, address_length(peer)) && errno != EINPROGRESS) {
		int error = -errno;

		close(fd);
		return error;
	}
	*result = tcp_adopt(network, fd, peer);
	return *result ? 0 : -ENOMEM;
}
