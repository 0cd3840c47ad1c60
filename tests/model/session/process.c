/* The process around a session: it takes steps, one action to a move, and keeps what a stream would. */
#include <string.h>

#include "rstream/base/secret.h"
#include "tests/model/session/world.h"

struct coverage coverage;

static struct end *end_of(struct session *session)
{
	return container_of(session, struct end, session);
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-*): the linker's names for a wrapped function */
typeof(epoch_step) __real_epoch_step, __wrap_epoch_step;

unsigned __wrap_epoch_step(struct epoch *epoch, const struct epoch_event *event, const struct link_view *link)
{
	struct end *end = container_of(epoch, struct end, session.epoch);
	const struct process *peer = process_of(peer_of(end));
	enum tx_state tx = epoch->tx;
	enum rx_state rx = epoch->rx;
	unsigned due = __real_epoch_step(epoch, event, link);

	coverage.events |= UINT64_C(1) << event->kind;
	end->lost_contact |= event->kind == EVENT_PEER_GONE;
	if (!on_shm() && peer->killed && world.link_cut)
		justify_reset(end);
	/* A reader that has asked for no prefix needs the channel. */
	if (epoch->mine.flags & NOTICE_BARE && (world.channel_lost || world.channel_silent))
		justify_reset(end);
	/* The writer died just before the wait ran out. */
	if (event->kind == EVENT_FENCED && !event->flag && on_shm() && peer->gone)
		justify_reset(end);
	/* A freeze may be followed by another move at once. */
	if (event->kind == EVENT_TX_FROZEN) {
		coverage.tx_moves[tx] |= 1 << TX_FROZEN;
		tx = TX_FROZEN;
	}
	coverage.tx_moves[tx] |= 1 << epoch->tx;
	coverage.rx_moves[rx] |= 1 << epoch->rx;
	require(link->state != LINK_CORRUPT && (epoch->contact != CONTACT_LOST || end->lost_contact),
		"an honest peer is taken for a broken one");
	return due;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-*) */

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* Memory neither faults nor runs out here. */

bool user_copy(void *to, const void *from, size_t length)
{
	return memcpy(to, from, length);
}

bool copier_copy(struct copier *copier, uint8_t *to, const uint8_t *from, size_t length)
{
	object("a piece is longer than the window");
}

void *secret_pages_get(size_t size)
{
	static uint8_t pages[sizeof(struct socket)];

	return pages;
}

void pages_put(void *pages, size_t size)
{
}

static bool is_in_kernel(struct session *session, enum direction direction)
{
	return false;
}

static bool may_start(struct session *session, enum direction direction, uint64_t offset, bool crowded)
{
	return true;
}

static bool defers_replay(struct session *session)
{
	return false;
}

static bool has_news(struct session *session)
{
	return end_of(session)->promised;
}

static void tell(struct session *session)
{
	carrier_tell(end_of(session));
}

static void publish_ownership(struct session *session, enum ownership ownership)
{
	end_of(session)->ownership = ownership;
}

static bool keep(struct session *session)
{
	return true;
}

static void detach(struct session *session)
{
	end_of(session)->lost_contact = true;
}

static void link_carried(struct session *session, enum direction direction, size_t bytes)
{
}

static void anchor_carried(struct session *session, enum direction direction, size_t bytes, bool for_program)
{
}

void process_engage(struct end *end)
{
	static const struct session_owner owner = { is_in_kernel, may_start,	     defers_replay, has_news,
						    tell,	  publish_ownership, keep,	    detach,
						    link_carried, anchor_carried };
	static struct anchor anchors[MOST_ENDS];

	session_owner = &owner;
	anchors[number_of(end)].fd = (int)number_of(end);
	end->session = session_new(&anchors[number_of(end)], &end->shm.link, PREFIX_TAG);
	end->ownership = end->session.epoch.done.ownership;
	end->engaged = true;
}

bool process_keep(struct end *end)
{
	struct notice notice = { 0 };

	if (!end->keeping)
		return false;
	link_fetch_notice(&end->shm.link, 0, &notice);
	if (notice.flags & NOTICE_REPLAYING) {
		anchor_unfence((int)number_of(end), (int[2]){ 0 });
	} else if (process_of(peer_of(end))->gone || world.channel_lost || notice.flags & NOTICE_GONE) {
		justify_reset(end);
		refill_salvage(&(struct fenced_anchor){ (int)number_of(end), .start = end->start, -1 }, &end->shm.link);
	} else {
		return false;
	}
	end->keeping = false;
	end->start = 0;
	return true;
}

static void finish_step(struct end *end)
{
	end->stepping = false;
	end->step = (struct session_step){ 0 };
}

/* Ends the step if no action can be done now. Only a trial in a copy of the world tells. */
static void look_ahead(struct end *end)
{
	struct session_step trial = end->step;
	struct world before;

	end->stepping = trial.due & ~trial.passed_over;
	if (end->stepping) {
		world_save(&before);

		bool possible = session_act(&end->session, &trial) != ACTION_KINDS;

		world_restore(&before);
		end->stepping = possible;
		end->step.passed_over = trial.passed_over;
	}
	if (!end->stepping)
		finish_step(end);
}

/* What no longer matters is cleared, so that states which differ only there are one. */
void process_let_go(struct end *end)
{
	if (end->session.epoch.done.kept && end->socket.fenced) {
		end->keeping = true;
		end->start = end->session.epoch.theirs.start;
	}
	finish_step(end);
	end->engaged = end->saw_hangup = end->lost_contact = false;
	end->promised = 0;
	carrier_drop_notices(end);
	memset(&end->session, 0, sizeof end->session);
}

static void end_epoch(struct end *end)
{
	require(epoch_final_reason(&end->session.epoch) != REASON_NONE, "an epoch ends without a reason");
	require(!end->socket.fenced || end->session.epoch.done.kept, "the fence outlives its epoch");
	end->ownership = OWNERSHIP_NONE;
	process_let_go(end);
	if (end->closed && !end->has_relative && !end->outsider)
		socket_release(end);
}

bool process_act(struct end *end)
{
	const struct epoch *epoch = &end->session.epoch;

	if (!end->stepping || !is_running(end))
		return false;
	/* Until it hears of the start, an end cannot tell that it has had the link's bytes from a replay. */
	if (epoch->closing && link_unread(&end->shm.link) && !(epoch->theirs.flags & NOTICE_STARTED))
		justify_reset(end);

	enum epoch_action action = session_act(&end->session, &end->step);

	coverage.actions |= UINT64_C(1) << action;
	if (action == ACTION_END)
		end_epoch(end);
	else
		look_ahead(end);
	return true;
}

void process_step(struct end *end)
{
	if (!end->engaged)
		return;
	end->step = session_begin_step(&end->session);
	look_ahead(end);
}

void process_step_with(struct end *end, struct epoch_event event)
{
	session_look(&end->session);
	session_record(&end->session, event);
	process_step(end);
}
