/* Commands for fi_control that only the bundled providers know (docs/formats/provider-frames.md). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/socket.h>

/* The ep_attr->protocol of fabsock_sockets, whose connected MSG endpoints take all but the last two commands. */
#define PROTOCOL_SOCKETS (1U << 31 | 0x667301)

enum {
	/*
	 * From now on a transfer enters the kernel before its call returns, and FI_MORE puts off only the push. The
	 * connection then ends in order only if the process dies, and only if the kernel has all that was posted.
	 */
	CONTROL_WRITE_THROUGH = 0x66730001,
	CONTROL_PUSH,
	/* Fills in a struct kernel_room, or fails if nothing can be sent any more. */
	CONTROL_ROOM,
	/* The process's death will reset the connection too. */
	CONTROL_NEVER_END_IN_ORDER,
	/* Succeeds if the connection has ended with the peer's FIN, between two frames. */
	CONTROL_HAS_ENDED_IN_ORDER,
	/* For a passive endpoint: takes a struct host_filter. */
	CONTROL_FILTER_HOSTS,
	/* For a domain: later connections use the host's BBR only if they write through, and over a long path. */
	CONTROL_PACE_ONLY_FAR,
};

/* Of a send buffer, in the kernel's own measure, which counts its overhead too. */
struct kernel_room {
	size_t free, size;
};

/* It is asked during progress, before anything is read from a new connection. */
struct host_filter {
	bool (*admits)(void *context, const struct sockaddr *peer);
	void *context;
};
