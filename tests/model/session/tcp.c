/* The anchor, as Linux behaves. */
#include <errno.h>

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

int socket_send(struct end *end, uint8_t byte)
{
	struct socket *socket = &end->socket, *to = &peer_of(end)->socket;

	if (socket->dead || socket->shut[TX])
		return take_error(socket) ?: -EPIPE;
	require(to->sent < sizeof to->bytes, "the anchor is sent more than there is");
	if (!to->dead)
		to->bytes[to->sent++] = byte;
	socket_flow(peer_of(end));
	return 0;
}

int socket_receive(struct end *end)
{
	struct socket *socket = &end->socket;

	if (socket_unread(end))
		return socket->bytes[socket->read++];
	if (socket->fin)
		return SOCKET_END;
	if (socket->error)
		return take_error(socket);
	if (socket->disconnected)
		return -ENOTCONN;
	return socket_has_ended(end) ? SOCKET_END : -EAGAIN;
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

void socket_shut_down(struct end *end, unsigned directions)
{
	end->socket.shut[RX] |= directions >> RX & 1;
	end->socket.shut[TX] |= directions >> TX & 1;
	if (!end->socket.shut[TX] || end->socket.dead)
		return;
	peer_of(end)->socket.fin_sent = true;
	socket_flow(peer_of(end));
}

void socket_abort(struct end *end, bool then_end)
{
	struct socket *socket = &end->socket;

	if (!socket->dead)
		socket->error = ECONNRESET;
	die(end);
	socket->read = socket->arrived;
	socket->fin = false;
	socket->disconnected = !then_end;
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
		socket_shut_down(end, 1 << TX);
}
