/* Reads and writes of one byte: through the library, as the stream layer routes them, and past its sight. */
#include <errno.h>

#include "tests/model/session/world.h"

static enum route route_of(const struct end *end, enum direction direction)
{
	struct link_view view = link_view(&end->shm.link);

	return end->engaged ? epoch_route(&end->epoch, &view, direction) : ROUTE_KERNEL;
}

static bool may_call(const struct end *end)
{
	return is_idle(end) && !end->closed;
}

static void take_result(struct end *end, int result)
{
	if (result == -EAGAIN)
		return;
	if (result == SOCKET_END) {
		judge_end_of_stream(end);
	} else if (result >= 0) {
		judge_byte(end, result);
	} else {
		judge_error(end, -result);
		end->read_all = true;
	}
}

static int take_error(struct end *end)
{
	int error = end->epoch.error;

	if (end->epoch.fate == FATE_RESET)
		end->socket.error = 0;
	driver_step_with(end, (struct epoch_event){ .kind = EVENT_ERROR_TAKEN });
	return -error;
}

static int read_link(struct end *end)
{
	struct link *link = &end->shm.link;
	uint8_t byte = link->rx_ring[link->consumed % WINDOW];

	if (link->ops->release(link, 1))
		return byte;
	if (end->epoch.escape && end->epoch.rx != RX_SALVAGING)
		return -EAGAIN;
	end->ownership = OWNERSHIP_HAZARD;
	link->consumed++;
	return byte;
}

static int read_steadily(struct end *end)
{
	struct link *link = &end->shm.link;

	if (!link_unread(link))
		link->ops->refresh_rx(link);
	if (link->state == LINK_UP && !link->rx_sealed && !link->rx_frozen)
		return link_unread(link) ? read_link(end) : -EAGAIN;
	driver_step(end);
	return -EAGAIN;
}

static int explain_nothing(struct end *end, bool anchor_ended)
{
	const struct epoch *epoch = &end->epoch;
	bool over = epoch_is_broken(epoch) || (epoch_knows_end(epoch) && (anchor_ended || epoch->error));

	if (epoch_is_broken(epoch) && epoch->fate != FATE_RESET) {
		driver_record(end, (struct epoch_event){ .kind = EVENT_RAN_INTO_BREAK });
		return -EAGAIN;
	}
	if (over && epoch->error)
		return take_error(end);
	return over ? SOCKET_END : -EAGAIN;
}

/* Until the writer has started, only bytes that were in the anchor before a look at its notice are sure to come first.
 */
static bool must_fetch_notice(const struct epoch *epoch)
{
	return on_shm() && !(epoch->theirs.flags & NOTICE_STARTED) && !epoch_knows_end(epoch) &&
	       !epoch_is_broken(epoch);
}

static int read_carefully(struct end *end)
{
	const struct epoch *epoch = &end->epoch;
	struct link *link = &end->shm.link;
	struct link_view view = link_view(link);
	enum read_source source = epoch_plan(epoch, &view).source;
	int result = -EAGAIN;

	if (must_fetch_notice(epoch)) {
		source = socket_unread(end) ? READ_ANCHOR : READ_NOTHING;
		if (link->ops->fetch_notice(link, epoch->theirs.flags, &(struct notice){ 0 }))
			return -EAGAIN;
	}
	if (source == READ_LINK)
		return read_link(end);
	if (source == READ_ANCHOR && epoch->fate != FATE_RESET)
		result = socket_receive(end);
	if (result >= 0 && result != SOCKET_END) {
		driver_record(end, (struct epoch_event){ .kind = EVENT_ANCHOR_READ, .count = 1 });
		return result;
	}
	driver_save_error(end, result);
	return explain_nothing(end, result != -EAGAIN);
}

bool read_byte(struct end *end)
{
	if (!may_call(end) || end->read_all)
		return false;

	enum route route = route_of(end, RX);

	if (route == ROUTE_KERNEL) {
		take_result(end, socket_receive(end));
	} else if (route == ROUTE_LINK) {
		take_result(end, read_steadily(end));
	} else {
		take_result(end, read_carefully(end));
		driver_step(end);
	}
	return true;
}

bool read_directly(struct end *end)
{
	if (!end->outsider || end->read_all)
		return false;
	take_result(end, socket_receive(end));
	return true;
}

static bool has_more_to_write(const struct end *end)
{
	return end->written < scenario.bytes[number_of(end)] && !end->write_failed && !end->shut[TX];
}

static void take_write_result(struct end *end, int result)
{
	end->written += !result;
	end->write_failed = result;
	/* On a fabric a death resets the anchor, and a write may be the first to find that. */
	if (result == -ECONNRESET && !on_shm() && process_of(peer_of(end))->killed)
		end->saw_error = true;
	else if (result)
		judge_error(end, -result);
}

/* A byte that has come from a pipe cannot be put back. */
static void write_link(struct end *end, bool spliced)
{
	struct link *link = &end->shm.link;

	if (!link_room(link))
		link->ops->refresh_tx(link);
	if (link->state != LINK_UP || link->tx_frozen) {
		driver_step(end);
		return;
	}
	if (!link_room(link))
		return;
	link->tx_ring[link->written % WINDOW] = end->written;
	if (link->ops->publish(link, 1)) {
		end->written++;
		return;
	}
	end->written += spliced;
	driver_record(end, (struct epoch_event){ .kind = EVENT_UNPUBLISHED, .count = spliced });
	driver_step(end);
}

bool write_byte(struct end *end)
{
	if (!may_call(end) || !has_more_to_write(end))
		return false;

	enum route route = route_of(end, TX);

	if (route == ROUTE_KERNEL || end->epoch.fate == FATE_RESET)
		take_write_result(end, socket_send(end, end->written));
	else if (route == ROUTE_LINK)
		write_link(end, false);
	else if (epoch_is_broken(&end->epoch))
		driver_step_with(end, (struct epoch_event){ .kind = EVENT_RAN_INTO_BREAK });
	else if (end->epoch.error)
		take_write_result(end, take_error(end));
	return true;
}

bool splice_byte(struct end *end)
{
	if (!on_shm() || !may_call(end) || !has_more_to_write(end) || route_of(end, TX) != ROUTE_LINK ||
	    !(end->shm.tx->head & SHM_FROZEN))
		return false;
	write_link(end, true);
	return true;
}

bool write_directly(struct end *end)
{
	if (!end->outsider || !has_more_to_write(end))
		return false;
	take_write_result(end, socket_send(end, end->written));
	return true;
}
