/* getsockname and getpeername, which go on giving the connection's own names after a refill (anchor_refill). */
#include <errno.h>
#include <string.h>

#include "rstream/base/sys.h"
#include "rstream/socket/engine.h"
#include "rstream/socket/io.h"
#include "rstream/socket/libc.h"
#include "rstream/socket/process.h"
#include "rstream/socket/table.h"

union socket_name {
	struct sockaddr_in four;
	struct sockaddr_in6 six;
};

/* Replaces the kernel's answer, if the anchor was refilled before it or meanwhile. */
static int correct(int result, int fd, bool peer, struct sockaddr *address, socklen_t *length, socklen_t room)
{
	struct sock *sock = as_sock(table_find(fd));
	union socket_name name = { .six = { 0 } };
	socklen_t size = sizeof name;
	struct tuple tuple;
	bool refilled = false;

	if (sock && sock->stream.anchor.refilled && (!result || errno == ENOTCONN))
		GUARDED_STREAM(stream, fd, (refilled = stream->anchor.refilled, tuple = stream->anchor.tuple));
	if (likely(!refilled) || sys(getsockname, fd, &name, &size))
		return result;
	name.four.sin_port = htons(peer ? tuple.peer_port : tuple.local_port);
	if (name.four.sin_family == AF_INET)
		name.four.sin_addr.s_addr = (peer ? tuple.peer : tuple.local).s6_addr32[3];
	else
		name.six.sin6_addr = peer ? tuple.peer : tuple.local;
	memcpy(address, &name, least(room, size));
	*length = size;
	return 0;
}

/* 0 where the kernel's answer stands, which for a bad pointer is EFAULT. */
static socklen_t room_for_name(int fd, const struct sockaddr *address, const socklen_t *length)
{
	return address && as_sock(table_find(fd)) && io_can_read(length, sizeof *length) ? *length : 0;
}

int engine_getsockname(int fd, struct sockaddr *address, socklen_t *length)
{
	socklen_t room = room_for_name(fd, address, length);
	int result = REAL_AS(typeof(engine_getsockname), "getsockname")(fd, address, length);

	return room ? correct(result, fd, false, address, length, room) : result;
}

int engine_getpeername(int fd, struct sockaddr *address, socklen_t *length)
{
	socklen_t room = room_for_name(fd, address, length);
	int result = REAL_AS(typeof(engine_getpeername), "getpeername")(fd, address, length);

	return room ? correct(result, fd, true, address, length, room) : result;
}
