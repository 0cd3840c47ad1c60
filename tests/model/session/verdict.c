/* What the program may see, and where the world may come to rest. */
#include <errno.h>

#include "tests/model/session/world.h"

void judge_byte(struct end *end, uint8_t byte)
{
	require(byte >= end->read, "a byte is doubled");
	require(byte == end->read++, "a byte is lost or out of order");
}

void judge_end_of_stream(struct end *end)
{
	const struct end *peer = peer_of(end);

	end->read_all = true;
	/* As in TCP, an error goes to one reader only, and that may be one in the library which has yet to return. */
	if (end->saw_error || (end->session.epoch.escape && end->session.epoch.error && end->stepping))
		return;
	if (end->shut[RX])
		return;
	require(end->read == peer->written, "the stream ends cleanly before its last byte");
	require(peer->shut[TX] || peer->closed || peer->socket.dead, "the stream ends although its writer goes on");
}

/* As in TCP. */
static bool is_closed_with_bytes_unread(const struct end *end)
{
	bool closing = end->closed || end->program == PROGRAM_LAST_MOMENT;

	return closing && !end->outsider && !end->has_relative && end->read != peer_of(end)->written;
}

void judge_error(struct end *end, int error)
{
	if (error == EPIPE && peer_of(end)->socket.released)
		return;
	require(end->may_reset || is_closed_with_bytes_unread(peer_of(end)), "the stream is reset without need");
	end->saw_error |= error != EPIPE;
}

static void judge_wait(const struct end *end)
{
	require(!is_running(end) || end->program == PROGRAM_RUNNING, "a forced wait never ends");
	require(!is_running(end) || !end->has_relative || end->outsider, "a relative waits for ever");
}

static void judge_progress(const struct end *end)
{
	const struct end *peer = peer_of(end);
	bool has_user = end->outsider || !end->closed;
	bool peer_has_finished = peer->shut[TX] || peer->socket.released || peer->socket.dead;

	/* Only a process that lives can take its fence down. */
	if (end->socket.fenced && process_of(end)->killed)
		return;
	/* With no channel, an empty replay that has no prefix shows only when more bytes, or the end, follow. */
	bool unseen_replay = end->lost_contact && end->session.epoch.mine.flags & NOTICE_BARE && !socket_unread(end);

	require(!end->engaged || !end->session.epoch.urgency || end->read_all || unseen_replay,
		"a hand-back never ends");
	require(!end->engaged || !end->closed, "a closed stream stays for ever");
	if (!has_user)
		return;
	require(end->read_all || (end->read == peer->written && !peer_has_finished), "a reader waits for ever");
	require(end->written == scenario.bytes[number_of(end)] || end->write_failed || end->shut[TX],
		"a writer waits for ever");
}

void judge_rest(enum rank rank)
{
	for (const struct end *end = world.ends; end < world.ends + end_count(); end++) {
		if (rank == RANK_TIMER)
			judge_wait(end);
		if (rank == RANK_RECOVERY)
			judge_progress(end);
	}
}
