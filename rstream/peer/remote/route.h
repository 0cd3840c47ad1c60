/* What the kernel shows of the way to another host. Any thread. */
#pragma once

#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

/* What a connected socket shows of its way. IPsec and tunnels lower the MTU. */
struct route_signs {
	uint32_t mtu;
	int interface, hops; /* of an accepted socket's SYN */
};

/* REASON_NONE if the peer is on a directly connected network, or else REASON_NETWORK, _NO_NETLINK or _DESCRIPTORS. */
enum reason route_check_direct(const struct tuple *anchor);
/* For an accepted socket: whether its SYN came through a router, though its peer's address is a neighbour's. */
bool route_is_translated(int fd, const struct tuple *anchor);

/*
 * REASON_NONE if TCP and UDP between the client and any side port leave this host as the socket's own packets do, or
 * else REASON_ROUTE or _DESCRIPTORS. `client_port` is that of the side connection, or 0 while there is none.
 */
enum reason route_check_side(int fd, const struct tuple *anchor, bool connector, uint16_t client_port);
struct route_signs route_signs_of(int fd, const struct tuple *anchor, bool connector);
