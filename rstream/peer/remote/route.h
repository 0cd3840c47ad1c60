/* Which peers are tried when FABSOCK_NETWORKS is not set. */
#pragma once

#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

/* REASON_NONE if the peer is on a directly connected network, or else REASON_NETWORK, _NO_NETLINK or _DESCRIPTORS. */
enum reason route_check_direct(const struct tuple *anchor);
/* For an accepted socket: whether its SYN came through a router, though its peer's address is a neighbour's. */
bool route_is_translated(int fd, const struct tuple *anchor);
