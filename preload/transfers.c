/* The read and write family. */
#include "preload/preload.h"

HOOK(ssize_t, read, int fd, void *buffer, size_t size)
{
	return engine_read(fd, buffer, size);
}
ALIAS(__read, read);

HOOK(ssize_t, __read_chk, int fd, void *buffer, size_t size, size_t room)
{
	preload_check_size(size, room);
	return engine_read(fd, buffer, size);
}

HOOK(ssize_t, readv, int fd, const struct iovec *parts, int count)
{
	return engine_readv(fd, parts, count);
}

HOOK(ssize_t, preadv2, int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	return engine_preadv2(fd, parts, count, offset, flags);
}
ALIAS(preadv64v2, preadv2);

HOOK(ssize_t, recv, int fd, void *buffer, size_t size, int flags)
{
	return engine_recv(fd, buffer, size, flags);
}

HOOK(ssize_t, __recv_chk, int fd, void *buffer, size_t size, size_t room, int flags)
{
	preload_check_size(size, room);
	return engine_recv(fd, buffer, size, flags);
}

HOOK(ssize_t, recvfrom, int fd, void *buffer, size_t size, int flags, struct sockaddr *address, socklen_t *length)
{
	return engine_recvfrom(fd, buffer, size, flags, address, length);
}

HOOK(ssize_t, __recvfrom_chk, int fd, void *buffer, size_t size, size_t room, int flags, struct sockaddr *address,
     socklen_t *length)
{
	preload_check_size(size, room);
	return engine_recvfrom(fd, buffer, size, flags, address, length);
}

HOOK(ssize_t, recvmsg, int fd, struct msghdr *message, int flags)
{
	return engine_recvmsg(fd, message, flags);
}

HOOK(int, recvmmsg, int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)
{
	return engine_recvmmsg(fd, messages, count, flags, timeout);
}

HOOK(ssize_t, write, int fd, const void *buffer, size_t size)
{
	return engine_write(fd, buffer, size);
}
ALIAS(__write, write);

HOOK(ssize_t, writev, int fd, const struct iovec *parts, int count)
{
	return engine_writev(fd, parts, count);
}

HOOK(ssize_t, pwritev2, int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	return engine_pwritev2(fd, parts, count, offset, flags);
}
ALIAS(pwritev64v2, pwritev2);

HOOK(ssize_t, send, int fd, const void *buffer, size_t size, int flags)
{
	return engine_send(fd, buffer, size, flags);
}
ALIAS(__send, send);

HOOK(ssize_t, sendto, int fd, const void *buffer, size_t size, int flags, const struct sockaddr *address,
     socklen_t length)
{
	return engine_sendto(fd, buffer, size, flags, address, length);
}

HOOK(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
	return engine_sendmsg(fd, message, flags);
}

HOOK(int, sendmmsg, int fd, struct mmsghdr *messages, unsigned count, int flags)
{
	return engine_sendmmsg(fd, messages, count, flags);
}

HOOK(ssize_t, sendfile, int fd, int source, off_t *offset, size_t count)
{
	return engine_sendfile(fd, source, offset, count);
}
ALIAS(sendfile64, sendfile);

HOOK(ssize_t, splice, int source, off_t *source_offset, int target, off_t *target_offset, size_t count, unsigned flags)
{
	return engine_splice(source, source_offset, target, target_offset, count, flags);
}
