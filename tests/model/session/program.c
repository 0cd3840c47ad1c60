/* The program's reads and writes: through its session, and past the library's sight. */
#include <errno.h>
#include <string.h>

#include "tests/model/session/world.h"

static enum route route_of(const struct end *end, enum direction direction)
{
	return end->engaged ? session_route(&end->session, direction) : ROUTE_KERNEL;
}

static bool may_call(const struct end *end)
{
	return is_idle(end) && !end->closed;
}

static void take_result(struct end *end, const uint8_t *bytes, long result, int flags)
{
	uint8_t read = end->read;

	for (long i = 0; i < result; i++)
		judge_byte(end, bytes[i]);
	if (flags & MSG_PEEK)
		end->read = read;
	if (!result) {
		judge_end_of_stream(end);
	} else if (result < 0 && result != -EAGAIN) {
		judge_error(end, (int)-result);
		end->read_all = true;
	}
}

/* One attempt, and the step that follows it. Returns what the call would, or -EAGAIN if it would try again. */
static long attempt(struct end *end, struct transfer *transfer)
{
	enum route route = route_of(end, transfer->direction);
	int result = session_transfer(&end->session, route, transfer);

	if (result == TRANSFER_AGAIN || transfer->must_step || (route == ROUTE_CAREFUL && transfer->direction == RX))
		process_step(end);
	return (long)transfer->done ?: result == TRANSFER_AGAIN ? -EAGAIN : result;
}

static long read_in_session(struct end *end, struct transfer *transfer)
{
	struct session *session = &end->session;
	enum route route = route_of(end, RX);
	unsigned events = session_events(session, route, ROUTE_LINK, anchor_poll(session->anchor->fd));
	uint64_t unread = session_unread(session, route);
	size_t quick = route == ROUTE_LINK && !transfer->flags && !transfer->move && unread >= transfer->total
			       ? session_receive_quickly(session, transfer->context, transfer->total)
			       : 0;
	long result = (long)quick ?: attempt(end, transfer);

	if (route == ROUTE_CAREFUL && result != -EAGAIN) {
		require(events & POLLIN, "poll does not show that a read would return");
		require(result <= (long)unread, "FIONREAD shows less than a read gives");
	}
	return result;
}

static long fill_pipe(struct transfer *transfer, void *span, size_t length)
{
	memcpy((uint8_t *)transfer->context + transfer->done, span, length);
	return (long)length;
}

static bool receive(struct end *end, size_t size, int flags, bool spliced)
{
	uint8_t bytes[MOST_BYTES];
	struct iovec part = { bytes, size };
	struct transfer transfer = { RX, flags, &part, 1, .total = size, .move = spliced ? fill_pipe : NULL, bytes };

	if (!may_call(end) || end->read_all)
		return false;

	bool by_kernel = route_of(end, RX) == ROUTE_KERNEL;

	/* The kernel needs no checking in every way. */
	if (by_kernel && (size > 1 || spliced))
		return false;
	/* After an escape, a byte that a pipe has taken just as the writer froze cannot be put back. */
	if (spliced && end->session.epoch.escape && peer_of(end)->shm.link.tx_frozen)
		justify_reset(end);
	take_result(end, bytes,
		    by_kernel ? anchor_receive((int)number_of(end), bytes, 1, 0) : read_in_session(end, &transfer),
		    flags);
	return true;
}

bool read_byte(struct end *end)
{
	return receive(end, 1, 0, false);
}

bool read_bytes(struct end *end)
{
	return receive(end, MOST_BYTES, 0, false);
}

bool peek(struct end *end)
{
	return receive(end, MOST_BYTES, MSG_PEEK, false);
}

bool splice_out(struct end *end)
{
	return receive(end, 1, 0, true);
}

bool read_directly(struct end *end)
{
	uint8_t byte;

	if (!end->outsider || end->read_all)
		return false;
	take_result(end, &byte, anchor_receive((int)number_of(end), &byte, 1, 0), 0);
	return true;
}

static bool has_more_to_write(const struct end *end)
{
	return end->written < scenario.bytes[number_of(end)] && !end->write_failed && !end->shut[TX];
}

static void take_write_result(struct end *end, long result)
{
	end->written += result > 0;
	if (result > 0 || result == -EAGAIN)
		return;
	end->write_failed = true;
	/* On a fabric a death resets the anchor, and a write may be the first to find that. */
	if (result == -ECONNRESET && !on_shm() && process_of(peer_of(end))->killed)
		end->saw_error = true;
	else
		judge_error(end, (int)-result);
}

static long empty_pipe(struct transfer *transfer, void *span, size_t length)
{
	memcpy(span, transfer->context, length);
	return (long)length;
}

static bool send_byte(struct end *end, bool spliced)
{
	uint8_t byte = end->written;
	struct iovec part = { &byte, 1 };
	struct transfer transfer = { TX, 0, &part, 1, .total = 1, .move = spliced ? empty_pipe : NULL, &byte };
	long result = TRANSFER_BY_KERNEL;

	if (!may_call(end) || !has_more_to_write(end))
		return false;
	if (route_of(end, TX) == ROUTE_LINK && !spliced && session_send_quickly(&end->session, &byte, 1))
		result = 1;
	else if (route_of(end, TX) != ROUTE_KERNEL)
		result = attempt(end, &transfer);
	/* The kernel's call comes after the step, which has only begun. */
	if (result == TRANSFER_BY_KERNEL)
		result = end->stepping ? -EAGAIN : socket_send(end, &byte, 1);
	take_write_result(end, result);
	return true;
}

bool write_byte(struct end *end)
{
	return send_byte(end, false);
}

/* It differs from a write only where the publish fails: a byte that has come from a pipe cannot be put back. */
bool splice_byte(struct end *end)
{
	return on_shm() && route_of(end, TX) == ROUTE_LINK && end->shm.tx->head & SHM_FROZEN && send_byte(end, true);
}

bool write_directly(struct end *end)
{
	if (!end->outsider || !has_more_to_write(end))
		return false;
	take_write_result(end, socket_send(end, &end->written, 1));
	return true;
}
