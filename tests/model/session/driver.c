/* The action loop and the actions, as the stream layer has them, but one action to a move. */
#include <errno.h>
#include <string.h>

#include "tests/model/session/world.h"

struct coverage coverage;

static struct link_view view_of(const struct end *end)
{
	return link_view(&end->shm.link);
}

void driver_record(struct end *end, struct epoch_event event)
{
	struct epoch *epoch = &end->epoch;
	struct link_view view = view_of(end);
	enum tx_state tx = epoch->tx;
	enum rx_state rx = epoch->rx;

	end->due = epoch_step(epoch, &event, &view);
	coverage.events |= UINT64_C(1) << event.kind;
	if (!on_shm() && process_of(peer_of(end))->killed && world.link_cut)
		justify_reset(end);
	/* A reader that has asked for no prefix needs the channel. */
	if (epoch->mine.flags & NOTICE_BARE && (world.channel_lost || world.channel_silent))
		justify_reset(end);
	/* A freeze may be followed by another move at once. */
	if (event.kind == EVENT_TX_FROZEN) {
		coverage.tx_moves[tx] |= 1 << TX_FROZEN;
		tx = TX_FROZEN;
	}
	coverage.tx_moves[tx] |= 1 << epoch->tx;
	coverage.rx_moves[rx] |= 1 << epoch->rx;
	require(view.state != LINK_CORRUPT && (epoch->contact != CONTACT_LOST || end->lost_contact),
		"an honest peer is taken for a broken one");
}

void driver_save_error(struct end *end, int result)
{
	if (result < 0 && result != -EAGAIN && result != -EPIPE && result != -ENOTCONN)
		driver_record(end, (struct epoch_event){ .kind = EVENT_ANCHOR_ERROR, .count = -result });
}

static void fetch_notice(struct end *end)
{
	struct link *link = &end->shm.link;
	struct notice notice;

	if (on_shm() && link->ops->fetch_notice(link, end->epoch.theirs.flags, &notice))
		driver_record(end, (struct epoch_event){ .kind = EVENT_NOTICE, .notice = &notice });
}

static bool is_anchor_whole(const struct end *end)
{
	return !epoch_is_broken(&end->epoch) && !end->epoch.error && !end->socket.error;
}

static bool can_find_replay(const struct end *end);

static bool can_be_done(const struct end *end, enum epoch_action action)
{
	const struct epoch *epoch = &end->epoch;
	const struct link *link = &end->shm.link;

	switch (action) {
	case ACTION_COUNT_READ:
	case ACTION_COUNT_WRITTEN:
		return socket_is_established(end);
	case ACTION_FREEZE_TX:
		return !end->promised || !link->written || epoch_is_broken(epoch);
	case ACTION_FIND_REPLAY:
		return can_find_replay(end);
	case ACTION_REPLAY:
		return !peer_of(end)->socket.jammed || end->socket.dead;
	case ACTION_DISCARD:
		return socket_unread(end) || socket_has_ended(end);
	case ACTION_CHECK_LANDING:
		return socket_unread(end) >= epoch_landing(epoch);
	case ACTION_REFILL:
		return !is_anchor_whole(end) || socket_has_ended(end) || epoch->patience;
	default:
		return true;
	}
}

static bool can_find_replay(const struct end *end)
{
	const struct socket *socket = &end->socket;

	if (!socket_unread(end))
		return socket->fin || socket->dead;
	return end->epoch.rx != RX_READY && (socket->bytes[socket->read] == PREFIX_BYTE || end->epoch.urgency);
}

static void find_replay(struct end *end)
{
	const struct socket *socket = &end->socket;
	struct wire_notice prefix = peer_of(end)->prefix;
	struct notice notice = { prefix.flags, prefix.reason, 0, prefix.consumed, prefix.from, prefix.to, 0 };

	if (!socket_unread(end))
		driver_record(end,
			      (struct epoch_event){ .kind = socket->fin ? EVENT_BARE_REPLAY_FOUND : EVENT_ANCHOR_FAILED,
						    .flag = true });
	else if (socket->bytes[socket->read] == PREFIX_BYTE)
		driver_record(end, (struct epoch_event){ .kind = EVENT_PREFIX_FOUND, .notice = &notice });
	else
		driver_record(end, (struct epoch_event){ .kind = EVENT_BARE_REPLAY_FOUND });
}

static struct epoch_event replay(struct end *end)
{
	const struct prefix *prefix = &end->epoch.prefix;

	if (end->epoch.prefix_left)
		end->prefix = (struct wire_notice){ prefix->flags,    prefix->reason, 0,
						    prefix->consumed, prefix->from,   prefix->to };

	int result = socket_send(end, end->epoch.prefix_left ? PREFIX_BYTE : end->ring[end->epoch.replayed % WINDOW]);

	driver_save_error(end, result);
	if (result)
		return (struct epoch_event){ .kind = EVENT_REPLAY_FAILED };
	if (end->epoch.reason == REASON_PEER_DIED && on_shm() && end->socket.error)
		driver_save_error(end, -ECONNRESET);
	return (struct epoch_event){ .kind = EVENT_REPLAYED, .count = 1 };
}

static struct epoch_event discard(struct end *end, uint64_t overlap)
{
	uint64_t taken = least(overlap, socket_unread(end));

	end->socket.read += taken;
	if (!taken)
		driver_save_error(end, socket_receive(end));
	return (struct epoch_event){ .kind = EVENT_ANCHOR_READ, .count = taken ?: overlap };
}

static struct epoch_event fence(struct end *end)
{
	struct socket *socket = &end->socket;

	socket->fenced = epoch_wants_fence(&end->epoch);
	socket_flow(end);

	bool in_time = !socket->dead && (unsigned)socket->arrived + socket->fin <= end->epoch.theirs.start;

	if (socket->fenced && !in_time && on_shm()) {
		in_time = !socket_has_ended(end) && end->shm.rx->tail & SHM_REPLAYED;
		/* The writer died just before the wait ran out. */
		if (process_of(peer_of(end))->gone)
			justify_reset(end);
		fetch_notice(end);
		socket->fenced = epoch_wants_fence(&end->epoch);
		socket_flow(end);
	}
	return (struct epoch_event){ .kind = EVENT_FENCED, .flag = !socket->fenced || in_time };
}

static void take_from_anchor(struct end *end, struct socket *remains, uint64_t limit)
{
	for (; limit && socket_unread(end); limit--)
		remains->bytes[remains->arrived++] = socket_receive(end);
}

/* False when bytes are missing. */
static bool gather(struct end *end, struct socket *remains)
{
	const struct epoch *epoch = &end->epoch;
	struct link *link = &end->shm.link;
	struct link_view view = view_of(end);
	struct read_plan plan = epoch_plan(epoch, &view);
	bool before_start = plan.source == READ_ANCHOR && plan.limit != UINT64_MAX;

	if (plan.source == READ_ANCHOR)
		take_from_anchor(end, remains, plan.limit);
	if (before_start && remains->arrived < plan.limit)
		return false;
	while ((before_start || plan.source == READ_LINK) && link_unread(link))
		remains->bytes[remains->arrived++] = link->rx_ring[link->consumed++ % WINDOW];
	if (epoch->rx >= RX_SALVAGING && !epoch_is_broken(epoch))
		take_from_anchor(end, remains, UINT64_MAX);
	return true;
}

static void refill_fenced(struct end *end, uint64_t start)
{
	struct socket remains = { .dead = true, .error = ECONNRESET };
	struct link *link = &end->shm.link;

	justify_reset(end);
	take_from_anchor(end, &remains, UINT64_MAX);
	while (end->socket.arrived == start && !end->socket.dead && link_unread(link))
		remains.bytes[remains.arrived++] = link->rx_ring[link->consumed++ % WINDOW];
	socket_abort(end, false);
	end->socket = remains;
}

bool driver_keep(struct end *end)
{
	struct link *link = &end->shm.link;
	struct notice notice;

	if (!end->keeping)
		return false;
	link->ops->fetch_notice(link, 0, &notice);
	if (notice.flags & NOTICE_REPLAYING) {
		end->socket.fenced = false;
		socket_flow(end);
	} else if (process_of(peer_of(end))->gone || world.channel_lost || notice.flags & NOTICE_GONE) {
		link->consumed = link->ops->freeze_rx(link);
		justify_reset(end);
		if (link_claim(link, RX))
			refill_fenced(end, end->start);
		else
			socket_abort(end, false);
	} else {
		return false;
	}
	end->keeping = false;
	end->start = 0;
	return true;
}

static void refill(struct end *end)
{
	struct socket remains = { .dead = true };
	bool whole = is_anchor_whole(end) && socket_has_ended(end);

	/* A connection that lives on, in a dead peer's heir, has to be cut. */
	if (!socket_has_ended(end))
		justify_reset(end);
	remains.fin = gather(end, &remains) && whole;
	remains.error = remains.fin ? 0 : ECONNRESET;
	socket_abort(end, false);
	end->socket = remains;
}

static struct epoch_event act_on_link(struct end *end, enum epoch_action action)
{
	struct link *link = &end->shm.link;
	struct epoch_event result = { .kind = EVENT_LOOK };

	switch (action) {
	case ACTION_SEAL_RX:
		link->ops->seal_rx(link);
		fetch_notice(end);
		return result;
	case ACTION_FREEZE_RX:
		result = (struct epoch_event){ .kind = EVENT_RX_FROZEN, .count = link->ops->freeze_rx(link) };
		fetch_notice(end);
		return result;
	case ACTION_CLAIM_SALVAGE:
		return (struct epoch_event){ .kind = EVENT_SALVAGE_CLAIMED, .flag = link_claim(link, RX) };
	case ACTION_FREEZE_TX:
		link_freeze_tx(link);
		end->left_link = scenario.durable;
		return (struct epoch_event){ .kind = EVENT_TX_FROZEN };
	case ACTION_CLAIM_REPLAY:
		return (struct epoch_event){ .kind = EVENT_REPLAY_CLAIMED, .flag = link_claim(link, TX) };
	case ACTION_TELL:
		carrier_tell(end);
		return (struct epoch_event){ .kind = EVENT_TOLD };
	case ACTION_DETACH:
		end->lost_contact = true;
		return (struct epoch_event){ .kind = EVENT_DETACHED };
	default:
		object("an action is unknown");
	}
}

static struct epoch_event act(struct end *end, enum epoch_action action)
{
	const struct epoch *epoch = &end->epoch;
	const struct socket *outgoing = &peer_of(end)->socket;
	struct link_view view = view_of(end);

	switch (action) {
	case ACTION_PUBLISH_OWNERSHIP:
		end->ownership = epoch_ownership(epoch, &view);
		return (struct epoch_event){ .kind = EVENT_OWNERSHIP_PUBLISHED };
	case ACTION_COUNT_READ:
		return (struct epoch_event){ .kind = EVENT_READ_COUNTED, .count = end->socket.read };
	case ACTION_COUNT_WRITTEN:
		return (struct epoch_event){ .kind = EVENT_WRITTEN_COUNTED,
					     .count = end->written,
					     .flag = scenario.crowded && outgoing->read != outgoing->sent };
	case ACTION_FIND_REPLAY:
		find_replay(end);
		return (struct epoch_event){ .kind = EVENT_LOOK };
	case ACTION_CLEAR_ERROR:
		end->socket.error = 0;
		return (struct epoch_event){ .kind = EVENT_ERROR_CLEARED };
	case ACTION_REPLAY:
		return replay(end);
	case ACTION_DISCARD:
		return discard(end, epoch_overlap(epoch, &view));
	case ACTION_CHECK_LANDING:
		return (struct epoch_event){ .kind = EVENT_LANDED };
	case ACTION_FENCE:
		return fence(end);
	case ACTION_KEEP:
		return (struct epoch_event){ .kind = EVENT_KEPT, .flag = true };
	case ACTION_REFILL:
		end->epoch.done.fence ? refill_fenced(end, epoch->theirs.start) : refill(end);
		return (struct epoch_event){ .kind = EVENT_REFILLED };
	case ACTION_RESET:
		socket_abort(end, epoch->urgency < URGENCY_QUIET);
		return (struct epoch_event){ .kind = EVENT_RESET };
	case ACTION_SHUT_DOWN:
		socket_shut_down(end, epoch_shutdowns(epoch));
		return (struct epoch_event){ .kind = EVENT_SHUT_DOWN };
	case ACTION_PREPARE_CLOSE:
		end->socket.resets_on_close = epoch_resets_at_close(epoch, &view);
		return (struct epoch_event){ .kind = EVENT_CLOSE_PREPARED };
	default:
		return act_on_link(end, action);
	}
}

static enum epoch_action next_action(const struct end *end)
{
	return __builtin_ctz(end->due & ~end->passed_over);
}

static void finish_step(struct end *end)
{
	end->stepping = false;
	end->due = end->passed_over = 0;
}

/* Passes over what cannot be done now. False when that ends the step. */
static bool find_action(struct end *end)
{
	for (; end->due & ~end->passed_over; end->passed_over |= 1U << next_action(end))
		if (can_be_done(end, next_action(end)))
			return end->stepping = true;
	finish_step(end);
	return false;
}

/* What no longer matters is cleared, so that states which differ only there are one. */
void driver_let_go(struct end *end)
{
	if (end->epoch.done.kept && end->socket.fenced) {
		end->keeping = true;
		end->start = end->epoch.theirs.start;
	}
	finish_step(end);
	end->engaged = end->saw_hangup = end->lost_contact = false;
	end->promised = 0;
	carrier_drop_notices(end);
	memset(&end->epoch, 0, sizeof end->epoch);
}

static void end_epoch(struct end *end)
{
	require(epoch_final_reason(&end->epoch) != REASON_NONE, "an epoch ends without a reason");
	require(!end->socket.fenced || end->epoch.done.kept, "the fence outlives its epoch");
	end->ownership = OWNERSHIP_NONE;
	driver_let_go(end);
	if (end->closed && !end->has_relative && !end->outsider)
		socket_release(end);
}

bool driver_act(struct end *end)
{
	if (!end->stepping || !is_running(end))
		return false;
	if (!find_action(end))
		return true;

	enum epoch_action action = next_action(end);

	/* Until it hears of the start, an end cannot tell that it has had the link's bytes from a replay. */
	if (end->epoch.closing && link_unread(&end->shm.link) && !(end->epoch.theirs.flags & NOTICE_STARTED))
		justify_reset(end);
	coverage.actions |= UINT64_C(1) << action;
	if (action == ACTION_END) {
		end_epoch(end);
	} else {
		driver_record(end, act(end, action));
		find_action(end);
	}
	return true;
}

void driver_step_with(struct end *end, struct epoch_event event)
{
	if (!end->engaged)
		return;
	end->shm.link.ops->refresh_rx(&end->shm.link);
	fetch_notice(end);
	driver_record(end, event);
	find_action(end);
}

void driver_step(struct end *end)
{
	driver_step_with(end, (struct epoch_event){ .kind = EVENT_LOOK });
}
