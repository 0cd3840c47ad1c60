#include "rstream/peer/remote/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

enum { BACKLOG = 1024 };

union side_address {
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static union side_address make_address(const struct in6_addr *host, uint16_t port, uint32_t scope)
{
	union side_address address = { .v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) } };

	if (IN6_IS_ADDR_V4MAPPED(host)) {
		address.v4.sin_family = AF_INET;
		address.v4.sin_addr.s_addr = host->s6_addr32[3];
	} else {
		address.v6.sin6_addr = *host;
		address.v6.sin6_scope_id = scope;
	}
	return address;
}

static void split_address(const union side_address *address, struct in6_addr *host, uint16_t *port)
{
	if (address->v4.sin_family == AF_INET)
		*host = (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(0xffff), address->v4.sin_addr.s_addr } };
	else
		*host = address->v6.sin6_addr;
	*port = ntohs(address->v4.sin_port);
}

static void set_option(int fd, int level, int name, int value)
{
	sys(setsockopt, fd, level, name, &value, sizeof value);
}

static int keep_unless(long error, int fd)
{
	if (!error)
		return fd;
	hidden_close(&fd);
	return error;
}

static int open_bound(int type, const struct tuple *anchor, uint16_t port)
{
	union side_address local = make_address(&anchor->local, port, anchor->scope);
	int fd = HIDDEN(sys(socket, local.v4.sin_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

	if (fd < 0)
		return fd;
	if (type == SOCK_STREAM) {
		set_option(fd, SOL_SOCKET, SO_REUSEADDR, port != 0);
		set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, true);
		set_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
	}
	return keep_unless(sys(bind, fd, &local, sizeof local), fd);
}

int side_listen(const struct tuple *anchor, uint16_t local_port)
{
	int fd = open_bound(SOCK_STREAM, anchor, local_port);

	if (fd < 0)
		return fd;
	return keep_unless(sys(listen, fd, BACKLOG), fd);
}

int side_connect(const struct tuple *anchor, uint16_t peer_port)
{
	union side_address peer = make_address(&anchor->peer, peer_port, anchor->scope);
	int fd = open_bound(SOCK_STREAM, anchor, 0);

	if (fd < 0)
		return fd;

	long error = sys(connect, fd, &peer, sizeof peer);

	return keep_unless(error == -EINPROGRESS ? 0 : error, fd);
}

long side_mtu(const struct tuple *anchor, uint16_t peer_port)
{
	union side_address peer = make_address(&anchor->peer, peer_port, anchor->scope);
	bool narrow = peer.v4.sin_family == AF_INET;
	int fd = open_bound(SOCK_DGRAM, anchor, 0), mtu = 0;

	if (fd < 0)
		return fd;

	long error = sys(connect, fd, &peer, sizeof peer)
			     ?: sys(getsockopt, fd, narrow ? IPPROTO_IP : IPPROTO_IPV6, narrow ? IP_MTU : IPV6_MTU,
				    &mtu, &(socklen_t){ sizeof mtu });

	hidden_close(&fd);
	return error ?: mtu;
}

int side_accept(int listener, struct tuple *channel)
{
	union side_address peer = { 0 };
	socklen_t size = sizeof peer;
	int fd = HIDDEN(sys(accept4, listener, &peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));

	if (fd >= 0)
		split_address(&peer, &channel->peer, &channel->peer_port);
	return fd;
}

int side_local_name(int fd, struct tuple *channel)
{
	union side_address local = { 0 };
	socklen_t size = sizeof local;
	long error = sys(getsockname, fd, &local, &size);

	if (!error)
		split_address(&local, &channel->local, &channel->local_port);
	return error;
}
