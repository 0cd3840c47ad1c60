/* The anchor, as Linux behaves. A descriptor is the number of its end. */
#include <errno.h>
#include <string.h>

#include "tests/model/session/world.h"

static bool is_held_up(const struct socket *socket)
{
	return socket->jammed || socket->fenced;
}

static int take_error(struct socket *socket)
{
	int error = socket->error;

	socket->error = 0;
	return -error;
}

/* What the sender's kernel still holds is lost. */
static void send_reset(struct end *from)
{
	struct socket *to = &peer_of(from)->socket;

	to->sent = to->arrived;
	to->fin_sent = to->fin;
	to->reset_sent = true;
	socket_flow(peer_of(from));
}

static void die(struct end *end)
{
	if (end->socket.dead)
		return;
	end->socket.dead = true;
	send_reset(end);
}

void socket_flow(struct end *end)
{
	struct socket *socket = &end->socket;

	if (is_held_up(socket) || socket->dead)
		return;
	if (socket->released && socket->arrived != socket->sent) {
		die(end);
		return;
	}
	socket->arrived = socket->sent;
	socket->fin = socket->fin_sent;
	if (socket->reset_sent) {
		socket->dead = true;
		socket->error = socket->fin ? EPIPE : ECONNRESET;
	}
}

long socket_send(struct end *end, const void *bytes, size_t length)
{
	struct socket *socket = &end->socket, *to = &peer_of(end)->socket;

	if (socket->dead || socket->shut[TX])
		return take_error(socket) ?: -EPIPE;
	require(to->sent + length <= sizeof to->bytes, "the anchor is sent more than there is");
	socket->written += length;
	if (!to->dead) {
		memcpy(to->bytes + to->sent, bytes, length);
		to->sent += length;
	}
	socket_flow(peer_of(end));
	return (long)length;
}

unsigned socket_unread(const struct end *end)
{
	return end->socket.arrived - end->socket.read;
}

bool socket_is_established(const struct end *end)
{
	return !end->socket.dead && !end->socket.fin && !end->socket.shut[TX];
}

bool socket_has_ended(const struct end *end)
{
	return end->socket.dead || end->socket.fin || end->socket.shut[RX];
}

void socket_time_out(struct end *end)
{
	die(end);
	end->socket.error = ETIMEDOUT;
	end->socket.timed_out = true;
}

/* Its last holder closes it. */
void socket_release(struct end *end)
{
	if (end->socket.released)
		return;
	end->socket.released = true;
	if (end->socket.resets_on_close || socket_unread(end))
		die(end);
	else
		anchor_shut_down((int)number_of(end), SHUT_WR);
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

long anchor_receive(int fd, void *bytes, size_t length, int flags)
{
	struct socket *socket = &world.ends[fd].socket;

	length = least(length, anchor_unread(fd));
	if (!(flags & MSG_TRUNC))
		memcpy(bytes, socket->bytes + socket->read, length);
	socket->read += flags & MSG_PEEK ? 0 : length;
	if (length || socket->fin)
		return (long)length;
	if (socket->error)
		return take_error(socket);
	if (socket->disconnected)
		return -ENOTCONN;
	return socket_has_ended(&world.ends[fd]) ? 0 : -EAGAIN;
}

long anchor_transfer(int fd, bool sending, const struct iovec *parts, size_t count, int flags)
{
	require(!sending && count == 1, "a session writes the program's bytes to the anchor");
	return anchor_receive(fd, parts->iov_base, parts->iov_len, flags);
}

long anchor_discard(int fd, size_t length)
{
	return anchor_receive(fd, NULL, length, MSG_TRUNC);
}

/* It takes a whole prefix, or one byte. */
long anchor_replay(int fd, const void *bytes, size_t length, bool more)
{
	struct end *end = &world.ends[fd];

	if (end->socket.dead)
		return -EPIPE;
	return peer_of(end)->socket.jammed ? -EAGAIN : socket_send(end, bytes, length == PREFIX_SIZE ? length : 1);
}

uint64_t anchor_unread(int fd)
{
	return socket_unread(&world.ends[fd]);
}

unsigned anchor_poll(int fd)
{
	const struct end *end = &world.ends[fd];
	bool ended = socket_has_ended(end);

	return WRITABLE | (ended || socket_unread(end) ? READABLE : 0) | (ended ? POLLRDHUP : 0) |
	       (end->socket.dead || (ended && end->socket.shut[TX]) ? POLLHUP : 0) | (end->socket.error ? POLLERR : 0);
}

int anchor_state(int fd)
{
	return world.ends[fd].socket.dead ? TCP_CLOSE : TCP_ESTABLISHED;
}

bool anchor_count_received(int fd, uint64_t *count)
{
	const struct socket *socket = &world.ends[fd].socket;

	*count = socket->arrived + socket->fin;
	return !socket->dead;
}

bool anchor_count_read(int fd, uint64_t *count)
{
	*count = world.ends[fd].socket.read;
	return socket_is_established(&world.ends[fd]);
}

bool anchor_count_written(int fd, bool connector, uint64_t *count, uint64_t *queued)
{
	const struct socket *outgoing = &world.ends[fd ^ 1].socket;

	*count = world.ends[fd].socket.written;
	*queued = scenario.crowded && outgoing->read != outgoing->sent ? UINT32_MAX : 0;
	return socket_is_established(&world.ends[fd]);
}

void anchor_take_error(int fd)
{
	take_error(&world.ends[fd].socket);
}

void anchor_shut_down(int fd, int how)
{
	struct end *end = &world.ends[fd];

	end->socket.shut[RX] |= how != SHUT_WR;
	end->socket.shut[TX] |= how != SHUT_RD;
	if (!end->socket.shut[TX] || end->socket.dead)
		return;
	peer_of(end)->socket.fin_sent = true;
	socket_flow(peer_of(end));
}

void anchor_abort(int fd, bool then_end)
{
	struct socket *socket = &world.ends[fd].socket;

	if (!socket->dead)
		socket->error = ECONNRESET;
	die(&world.ends[fd]);
	socket->read = socket->arrived;
	socket->fin = false;
	socket->disconnected = !then_end;
}

void anchor_refill(int fd, const uint8_t *bytes, size_t length, bool clean, const int *minimum_hops)
{
	struct end *end = &world.ends[fd];

	/* A fence hides how the connection ends; and one that lives on, in a dead peer's heir, has to be cut. */
	if (minimum_hops || !socket_has_ended(end))
		justify_reset(end);
	anchor_abort(fd, false);
	end->socket = (struct socket){ .arrived = length, .dead = true, .fin = clean, .error = clean ? 0 : ECONNRESET };
	memcpy(end->socket.bytes, bytes, length);
}

struct linger anchor_set_linger(int fd, struct linger linger)
{
	struct linger before = { world.ends[fd].socket.resets_on_close, 0 };

	world.ends[fd].socket.resets_on_close = linger.l_onoff;
	return before;
}

bool anchor_fence(int fd, int saved[2])
{
	return world.ends[fd].socket.fenced = true;
}

bool anchor_is_fenced(int fd)
{
	return world.ends[fd].socket.fenced;
}

void anchor_unfence(int fd, const int saved[2])
{
	world.ends[fd].socket.fenced = false;
	socket_flow(&world.ends[fd]);
}

uint64_t anchor_inode(int fd)
{
	return 0;
}

int anchor_option(int fd, int level, int name, int otherwise)
{
	return otherwise;
}

void anchor_push(int fd)
{
}

void anchor_raise_sigpipe(void)
{
}
