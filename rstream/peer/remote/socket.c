#include "rstream/peer/remote/socket.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/link/fabric/address.h"

enum { BACKLOG = 1024 };

static void split_address(const union address *address, struct in6_addr *host, uint16_t *port)
{
	*host = address->any.sa_family == AF_INET ? tuple_map(address->v4.sin_addr.s_addr) : address->v6.sin6_addr;
	*port = address_port(address);
}

static void set_option(int fd, int level, int name, int value)
{
	sys(setsockopt, fd, level, name, &value, sizeof value);
}

static int open_bound(int type, const struct tuple *anchor, uint16_t port)
{
	union address local = address_from(&anchor->local, anchor->scope, port);
	int fd = HIDDEN(sys(socket, local.v4.sin_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

	if (fd < 0)
		return fd;
	if (type == SOCK_STREAM) {
		set_option(fd, SOL_SOCKET, SO_REUSEADDR, port != 0);
		set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, true);
		set_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
	}
	return hidden_unless_failed(fd, sys(bind, fd, &local, sizeof local));
}

int side_listen(const struct tuple *anchor, uint16_t local_port)
{
	int fd = open_bound(SOCK_STREAM, anchor, local_port);

	return fd < 0 ? fd : hidden_unless_failed(fd, sys(listen, fd, BACKLOG));
}

int side_connect(const struct tuple *anchor, uint16_t peer_port)
{
	union address peer = address_from(&anchor->peer, anchor->scope, peer_port);
	int fd = open_bound(SOCK_STREAM, anchor, 0);

	if (fd < 0)
		return fd;

	long error = sys(connect, fd, &peer, sizeof peer);

	return hidden_unless_failed(fd, error == -EINPROGRESS ? 0 : error);
}

long side_mtu(const struct tuple *anchor, uint16_t peer_port)
{
	union address peer = address_from(&anchor->peer, anchor->scope, peer_port);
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
	union address peer = { 0 };
	socklen_t size = sizeof peer;
	int fd = HIDDEN(sys(accept4, listener, &peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));

	if (fd >= 0)
		split_address(&peer, &channel->peer, &channel->peer_port);
	return fd;
}

int side_local_name(int fd, struct tuple *channel)
{
	union address local = { 0 };
	socklen_t size = sizeof local;
	long error = sys(getsockname, fd, &local, &size);

	if (!error)
		split_address(&local, &channel->local, &channel->local_port);
	return error;
}
