/* The rendezvous's sockets: hidden, non-blocking, and named by tuples. Errors are negative errnos. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

/* Each of these takes the addresses from an anchor, and a port of its own choice. */
int side_listen(const struct tuple *anchor, uint16_t local_port);
int side_connect(const struct tuple *anchor, uint16_t peer_port);
/* The MTU that a datagram to that port would have. It sends nothing. */
long side_mtu(const struct tuple *anchor, uint16_t peer_port);

/* These fill in the peer half and the local half of the tuple. */
int side_accept(int listener, struct tuple *channel);
int side_local_name(int fd, struct tuple *channel);
