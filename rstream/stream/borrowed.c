#include "rstream/stream/borrowed.h"

#include <netinet/tcp.h>
#include <string.h>

#include "rstream/base/sys.h"

static const int *in_keepalive(const struct keepalive *keepalive, int level, int name)
{
	if (level != IPPROTO_TCP)
		return level == SOL_SOCKET && name == SO_KEEPALIVE ? &keepalive->on : NULL;
	if (name == TCP_KEEPIDLE || name == TCP_KEEPINTVL)
		return name == TCP_KEEPIDLE ? &keepalive->idle : &keepalive->interval;
	if (keepalive->on && (name == TCP_KEEPCNT || name == TCP_USER_TIMEOUT))
		return name == TCP_KEEPCNT ? &keepalive->count : &keepalive->user_timeout;
	return NULL;
}

static bool is_for_probe(int level, int name)
{
	return in_keepalive(&(struct keepalive){ .on = true }, level, name);
}

bool borrowed_is(int level, int name)
{
	if (is_for_probe(level, name))
		return true;
	if (level == IPPROTO_TCP)
		return name == TCP_NODELAY || name == TCP_NOTSENT_LOWAT;
	return level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE || name == SO_LINGER);
}

static bool is_our_linger(const struct stream *stream, int level, int name)
{
	return level == SOL_SOCKET && name == SO_LINGER && stream_is_engaged(stream) &&
	       stream->session.epoch.done.reset_at_close;
}

long borrowed_get(struct stream *stream, int fd, int level, int name, void *value, socklen_t *length)
{
	const int *own =
		stream->lease.step == LEASE_PROBING ? in_keepalive(&stream->lease.keepalive, level, name) : NULL;
	long result = sys(getsockopt, fd, level, name, value, length);

	if (!result && own)
		memcpy(value, own, least(*length, sizeof *own));
	if (!result && is_our_linger(stream, level, name))
		memcpy(value, &stream->session.linger, least(*length, sizeof stream->session.linger));
	return result;
}

long borrowed_set(struct stream *stream, int fd, int level, int name, const void *value, socklen_t length)
{
	if (is_for_probe(level, name))
		lease_end_probe(stream);

	long result = sys(setsockopt, fd, level, name, value, length);

	if (!result && is_our_linger(stream, level, name))
		stream->session.linger = anchor_set_linger(fd, (struct linger){ .l_onoff = 1 });
	return result;
}
