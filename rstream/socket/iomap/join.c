/* Makes the lanes. The server listens at a side port, and sends the tokens to the stream's proven peer alone. */
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/random.h>

#include "rstream/base/clock.h"
#include "rstream/base/tuple.h"
#include "rstream/socket/iomap/iomap.h"

/* The client waits longer than the server, which may be slow to accept. */
enum { PORT_TRIES = 64, CLIENT_PATIENCE_SECONDS = 60 };

union lane_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static struct in6_addr host_of(const union lane_address *address)
{
	return address->any.sa_family == AF_INET ? tuple_map(address->v4.sin_addr.s_addr) : address->v6.sin6_addr;
}

static void set_number(const struct iomap *self, int fd, int level, int name, int value)
{
	self->engine->setsockopt(fd, level, name, &value, sizeof value);
}

static void set_patience(const struct iomap *self, int fd, int seconds)
{
	struct timeval patience = { .tv_sec = seconds };

	self->engine->setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
	self->engine->setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
}

/* With the lock. A lane must take the stream's route, and be no way around what the program has chosen. */
static int copy_route(const struct iomap *self, int fd)
{
	static const int options[][2] = { { SOL_SOCKET, SO_MARK },
					  { SOL_SOCKET, SO_BINDTODEVICE },
					  { IPPROTO_IP, IP_TOS },
					  { IPPROTO_IPV6, IPV6_TCLASS },
					  { IPPROTO_IPV6, IPV6_V6ONLY } };

	for (size_t i = 0; i < ARRAY_LENGTH(options); i++) {
		char theirs[32] = "", ours[32] = "";
		socklen_t length = sizeof theirs;

		if (self->engine->getsockopt(self->fd, options[i][0], options[i][1], theirs, &length))
			continue;
		self->engine->getsockopt(fd, options[i][0], options[i][1], ours, &(socklen_t){ sizeof ours });
		if (memcmp(theirs, ours, sizeof ours) != 0 &&
		    self->engine->setsockopt(fd, options[i][0], options[i][1], theirs, length))
			return -errno;
	}
	return 0;
}

/* With the lock. Returns a new rsocket, and the stream's local address. */
static int open_side(struct iomap *self, int side, union lane_address *local)
{
	if (!iomap_is_open(self) || getsockname(self->fd, &local->any, &(socklen_t){ sizeof *local }))
		return -EBADF;
	int fd = self->engine->socket(local->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	iomap_set_side(self, side, fd);
	set_number(self, fd, SOL_FABSOCK, FABSOCK_OPTION_UPGRADE, 1);
	set_number(self, fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return copy_route(self, fd) ?: fd;
}

/* With the lock. The invitation needs the stream's peer, and a stream with no traffic searches only when asked. */
static void hurry(const struct iomap *self)
{
	set_number(self, self->fd, SOL_FABSOCK, FABSOCK_OPTION_UPGRADE, 1);
}

/* Looks often at first, since the stream is just being upgraded. */
static uint64_t pause_since(uint64_t began)
{
	return least(MILLISECOND + (clock_now() - began) / 4, SECOND);
}

/* With the lock. */
static int listen_at_side(struct iomap *self, struct iomap_invitation *invitation)
{
	union lane_address local = { 0 };
	int fd = open_side(self, SIDE_LISTENER, &local), port;

	if (fd < 0)
		return fd;
	set_number(self, fd, SOL_SOCKET, SO_REUSEADDR, 1);
	self->engine->fcntl(fd, F_SETFL, O_NONBLOCK);
	if (getrandom(invitation, sizeof *invitation, 0) != sizeof *invitation)
		return -EOPNOTSUPP;
	memcpy(invitation->address, host_of(&local).s6_addr, sizeof invitation->address);
	for (int tries = 0; tries < PORT_TRIES; tries++) {
		if (self->engine->getsockopt(fd, SOL_FABSOCK, FABSOCK_OPTION_SIDE_PORT, &port,
					     &(socklen_t){ sizeof port }))
			return -EOPNOTSUPP;
		invitation->port = port;
		local.v4.sin_port = htons(port);
		if (!bind(fd, &local.any, sizeof local))
			return listen(fd, IOMAP_CALLERS) ? -errno : 0;
	}
	return -errno;
}

/* Each token opens its lane once. */
static void hear_caller(struct iomap *self, int side, const struct iomap_invitation *invitation)
{
	uint8_t token[IOMAP_TOKEN_SIZE];
	int fd = self->sides[side];
	ssize_t size = self->engine->recv(fd, token, sizeof token, MSG_DONTWAIT);

	if (size < 0 && errno == EAGAIN)
		return;
	for (int lane = 0; size == sizeof token && lane < LANES; lane++) {
		if (self->sides[lane] < 0 && iomap_tokens_match(token, invitation->calls[lane]) &&
		    self->engine->send(fd, invitation->answers[lane], sizeof token, MSG_NOSIGNAL) == sizeof token) {
			iomap_move_side(self, lane, side);
			return;
		}
	}
	iomap_set_side(self, side, -1);
}

/* A silent stranger holds up nobody: later callers take its place. */
static void take_caller(struct iomap *self, unsigned *turn)
{
	int fd = self->engine->accept4(self->sides[SIDE_LISTENER], NULL, NULL, SOCK_CLOEXEC);

	if (fd >= 0)
		iomap_set_side(self, SIDE_CALLER + (*turn)++ % IOMAP_CALLERS, fd);
}

/* An invitation is lost if the peer is between two epochs, so it is repeated. */
static bool invite(struct iomap *self, const struct iomap_invitation *invitation)
{
	pthread_mutex_lock(&self->lock);
	bool open = iomap_is_open(self);

	if (open &&
	    self->engine->setsockopt(self->fd, SOL_FABSOCK, FABSOCK_OPTION_INVITATION, invitation, sizeof *invitation))
		hurry(self);
	pthread_mutex_unlock(&self->lock);
	return open;
}

static int join_as_server(struct iomap *self)
{
	uint64_t began = clock_now(), invite_at = 0;
	struct iomap_invitation invitation;
	struct pollfd entries[SIDES];
	unsigned turn = 0;

	pthread_mutex_lock(&self->lock);
	int error = listen_at_side(self, &invitation);

	pthread_mutex_unlock(&self->lock);
	while (!error && (self->sides[LANE_TO_SERVER] < 0 || self->sides[LANE_TO_CLIENT] < 0)) {
		if (!clock_left(invite_at)) {
			if (!invite(self, &invitation) || !clock_left(began + IOMAP_PATIENCE_SECONDS * SECOND))
				return -EOPNOTSUPP;
			invite_at = clock_now() + pause_since(began);
		}
		for (int side = 0; side < SIDES; side++)
			entries[side] = (struct pollfd){ side < LANES ? -1 : self->sides[side], POLLIN, 0 };
		self->engine->poll(entries, SIDES, clock_left(invite_at) / MILLISECOND + 1);
		if (entries[SIDE_LISTENER].revents & POLLHUP)
			return -EBADF;
		for (int side = SIDE_CALLER; side < SIDES; side++)
			if (entries[side].revents)
				hear_caller(self, side, &invitation);
		if (entries[SIDE_LISTENER].revents)
			take_caller(self, &turn);
	}
	return error;
}

/* With the lock. */
static int await_invitation(struct iomap *self, struct iomap_invitation *invitation, union lane_address *peer)
{
	for (uint64_t began = clock_now();
	     iomap_is_open(self) && clock_left(began + CLIENT_PATIENCE_SECONDS * SECOND);) {
		if (!self->engine->getsockopt(self->fd, SOL_FABSOCK, FABSOCK_OPTION_INVITATION, invitation,
					      &(socklen_t){ sizeof *invitation }))
			return getpeername(self->fd, &peer->any, &(socklen_t){ sizeof *peer }) ? -ECONNRESET : 0;
		hurry(self);
		struct timespec until = clock_timespec(clock_now() + pause_since(began));

		pthread_cond_timedwait(&self->changed, &self->lock, &until);
	}
	return -EOPNOTSUPP;
}

static int call(struct iomap *self, int lane, const struct iomap_invitation *invitation, const union lane_address *peer)
{
	union lane_address local = { 0 };
	uint8_t answer[IOMAP_TOKEN_SIZE];

	pthread_mutex_lock(&self->lock);
	int fd = open_side(self, lane, &local);

	pthread_mutex_unlock(&self->lock);
	if (fd < 0)
		return fd;
	local.v4.sin_port = 0;
	set_patience(self, fd, IOMAP_PATIENCE_SECONDS);
	if (bind(fd, &local.any, sizeof local) || self->engine->connect(fd, &peer->any, sizeof *peer) ||
	    self->engine->send(fd, invitation->calls[lane], sizeof answer, MSG_NOSIGNAL) != sizeof answer ||
	    self->engine->recv(fd, answer, sizeof answer, MSG_WAITALL) != sizeof answer ||
	    !iomap_tokens_match(answer, invitation->answers[lane]))
		return -EHOSTUNREACH;
	return 0;
}

static int join_as_client(struct iomap *self)
{
	struct iomap_invitation invitation = { 0 };
	union lane_address peer = { 0 };

	pthread_mutex_lock(&self->lock);
	int error = await_invitation(self, &invitation, &peer);

	pthread_mutex_unlock(&self->lock);
	if (error)
		return error;
	/* Behind address translation, that port would be somebody else's. */
	if (memcmp(invitation.address, host_of(&peer).s6_addr, sizeof invitation.address) != 0)
		return -EHOSTUNREACH;
	peer.v4.sin_port = htons(invitation.port);
	return call(self, LANE_TO_SERVER, &invitation, &peer) ?: call(self, LANE_TO_CLIENT, &invitation, &peer);
}

int iomap_join(struct iomap *self)
{
	int error = self->server ? join_as_server(self) : join_as_client(self);

	for (int side = error ? 0 : LANES; side < SIDES; side++)
		iomap_set_side(self, side, -1);
	if (!error) {
		set_patience(self, iomap_lane(self, true), IOMAP_PATIENCE_SECONDS);
		set_patience(self, iomap_lane(self, false), 0);
	}
	return error;
}
