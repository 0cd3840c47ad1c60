/* Opening the sockets that the transports use. */
#pragma once

#include "util/base/address.h"
#include "util/base/loop.h"

/* Returns a non-blocking, close-on-exec socket that is bound to `local`, or a negative errno. Fills in the port. */
int socket_open_bound(int type, union inet_address *local);
/* Gives the watch a new UDP socket, and adds it to the loop. */
int socket_watch_datagrams(struct loop *loop, struct fd_watch *watch, union inet_address *local);

static inline int socket_set(int fd, int level, int name, int value)
{
	return setsockopt(fd, level, name, &value, sizeof(value));
}
