/* All that can happen to an end: by its service thread, its timers, its program, and bad luck. */
#include <errno.h>
#include <string.h>

#include "tests/model/session/world.h"

struct world world;
struct scenario scenario;

static bool can_step(const struct end *end)
{
	return end->engaged && is_idle(end);
}

static bool step_with(struct end *end, struct epoch_event event)
{
	if (!can_step(end))
		return false;
	process_step_with(end, event);
	return true;
}

static bool hand_back(struct end *end, enum reason reason, enum urgency urgency)
{
	return step_with(end, EVENT(LEAVE, .reason = reason, .urgency = urgency));
}

/* The service thread. */

static bool look(struct end *end)
{
	return step_with(end, EVENT(LOOK));
}

static bool greet(struct end *end)
{
	return end->session.epoch.contact == CONTACT_OFFERED && step_with(end, EVENT(GREETED));
}

static bool hear(struct end *end)
{
	if (!can_step(end) || !end->inbox_length || (world.channel_silent && !end->promised) ||
	    end->session.epoch.contact == CONTACT_OFFERED)
		return false;

	struct notice notice = carrier_next_notice(end);

	return step_with(end, EVENT(NOTICE, .notice = &notice));
}

static bool lose_contact(struct end *end, enum reason reason)
{
	return step_with(end, EVENT(PEER_GONE, .reason = reason));
}

static bool see_channel_end(struct end *end)
{
	bool ended = world.channel_lost || process_of(peer_of(end))->gone;

	return ended && !world.channel_silent && can_step(end) && !end->lost_contact && !end->inbox_length &&
	       lose_contact(end, REASON_PEER_DIED);
}

static bool see_link_fail(struct end *end)
{
	const struct end *peer = peer_of(end);
	bool closed = scenario.medium == MEDIUM_TRUNK ? process_of(peer)->gone : !peer->engaged;

	if (on_shm() || !can_step(end) || end->link_down || !(closed || world.link_cut))
		return false;
	/* A durable link ends after its last byte. */
	if (scenario.durable && !world.link_cut && end->delivered != peer->shm.link.written)
		return false;
	end->link_down = true;
	return look(end);
}

static bool see_hangup(struct end *end)
{
	bool hung_up = end->socket.dead || (end->socket.fin && end->socket.shut[TX]);

	if (!hung_up || !can_step(end) || end->saw_hangup)
		return false;
	end->saw_hangup = true;
	if (end->socket.timed_out && !epoch_knows_end(&end->session.epoch))
		session_time_out(&end->session);
	return hand_back(end, REASON_CLOSED, URGENCY_GENTLE);
}

/* Timers. */

static bool suspect_peer(struct end *end)
{
	const struct epoch *epoch = &end->session.epoch;
	bool stray = !on_shm() && epoch->rx == RX_ON_LINK && socket_unread(end);

	if (!can_step(end) || !(socket_has_ended(end) || stray) || (end->lost_contact && on_shm()) ||
	    epoch->link_given_up || epoch_is_broken(epoch) || epoch_knows_end(epoch))
		return false;
	if (!epoch->urgency || !(end->socket.dead || epoch->incoming.bare))
		return !epoch->urgency && hand_back(end, REASON_CLOSED, URGENCY_GENTLE);
	if (!on_shm())
		justify_reset(end);
	return lose_contact(end, REASON_CLOSED);
}

static bool grow_impatient(struct end *end)
{
	return !on_shm() && end->session.epoch.urgency >= URGENCY_QUIET &&
	       !(end->session.epoch.mine.flags & NOTICE_BARE) && step_with(end, EVENT(IMPATIENT));
}

static bool can_promise_delivery(const struct end *end)
{
	const struct end *peer = peer_of(end);

	return !on_shm() && !world.channel_lost && !world.channel_silent && peer->engaged &&
	       peer->session.epoch.tx < TX_FROZEN;
}

/* The stream takes a step first, so this applies only where a step would change nothing. */
static bool stop_waiting(struct end *end, struct epoch_event event)
{
	struct end before = *end;

	if (event.delivered && !can_promise_delivery(end))
		return false;
	process_step(end);
	if (memcmp(&before, end, sizeof before)) { // NOLINT(bugprone-suspicious-*): its padding is zero
		*end = before;
		return false;
	}
	session_tell_all(&end->session);
	if (event.delivered)
		peer_of(end)->promised = peer_of(end)->inbox_length;
	/* On shared memory an escape is exact, unless the writer has frozen and has yet to replay. */
	if (!on_shm() || end->shm.link.rx_frozen || peer_of(end)->shm.link.tx_frozen || peer_of(end)->socket.jammed)
		justify_reset(end);
	process_step_with(end, event);
	return true;
}

static bool is_forced(const struct end *end)
{
	return can_step(end) && end->session.epoch.urgency == URGENCY_FORCED;
}

static bool become_overdue(struct end *end, bool delivered)
{
	return is_forced(end) && !end->session.epoch.escape && !end->session.epoch.patience &&
	       stop_waiting(end, EVENT(OVERDUE, .delivered = delivered));
}

static bool overdue(struct end *end)
{
	return become_overdue(end, false);
}

static bool overdue_delivered(struct end *end)
{
	return become_overdue(end, true);
}

static bool give_up(struct end *end, bool delivered)
{
	struct epoch_event event = { .kind = EVENT_ABANDON, .reason = REASON_CLOSED, .delivered = delivered };

	return can_step(end) && end->session.epoch.urgency >= URGENCY_QUIET &&
	       end->session.epoch.patience != PATIENCE_ABANDONED && stop_waiting(end, event);
}

static bool abandon(struct end *end)
{
	return give_up(end, false);
}

static bool abandon_delivered(struct end *end)
{
	return give_up(end, true);
}

/* With a peer that answers and an anchor that flows, no forced wait may need this. */
static bool wait_in_vain(struct end *end)
{
	const struct end *peer = peer_of(end);
	bool hindered = process_of(peer)->stopped || peer->socket.jammed || end->socket.jammed;

	return hindered && is_forced(end) && end->session.epoch.patience && !epoch_is_settled(&end->session.epoch) &&
	       abandon(end);
}

/* The program. */

static bool is_free(const struct end *end)
{
	return can_step(end) && end->program == PROGRAM_RUNNING && !end->closed;
}

static bool has_settled(const struct end *end)
{
	return is_idle(end) && (!end->engaged || epoch_is_settled(&end->session.epoch));
}

static bool leave_gently(struct end *end)
{
	return is_free(end) && !end->session.epoch.urgency && hand_back(end, REASON_CLOSED, URGENCY_GENTLE);
}

static bool leave_quietly(struct end *end)
{
	return is_free(end) && end->session.epoch.urgency < URGENCY_QUIET && hand_back(end, REASON_IDLE, URGENCY_QUIET);
}

static bool force(struct end *end)
{
	if (!is_free(end) || end->outsider)
		return false;
	end->program = PROGRAM_WAITING;
	return hand_back(end, REASON_STDIO, URGENCY_FORCED);
}

static bool go_past_library(struct end *end)
{
	if (end->program != PROGRAM_WAITING || !has_settled(end))
		return false;
	end->program = PROGRAM_RUNNING;
	end->outsider = true;
	return true;
}

static bool shut_down(struct end *end, enum direction direction)
{
	if (end->shut[direction] || end->socket.released)
		return false;
	if (end->engaged && !end->closed && !is_idle(end))
		return false;
	end->shut[direction] = true;
	if (end->engaged && !end->closed)
		process_step_with(end, EVENT(SHUTDOWN, .count = 1 << direction));
	else
		anchor_shut_down((int)number_of(end), direction == TX ? SHUT_WR : SHUT_RD);
	return true;
}

static bool shut_down_writing(struct end *end)
{
	return is_free(end) && shut_down(end, TX);
}

static bool shut_down_reading(struct end *end)
{
	return is_free(end) && shut_down(end, RX);
}

static bool finish_writing(struct end *end)
{
	return (end->outsider || (is_idle(end) && !end->closed)) && shut_down(end, TX);
}

static bool close_socket(struct end *end, bool relative, bool linger)
{
	if (!is_free(end) || (end->outsider && !relative))
		return false;
	end->closed = true;
	end->has_relative = relative;
	end->socket.resets_on_close |= linger;
	if (linger)
		justify_reset(end);
	return step_with(end, EVENT(CLOSE, .heirs = relative, .flag = linger));
}

static bool close_plainly(struct end *end)
{
	return close_socket(end, false, false);
}

static bool close_abruptly(struct end *end)
{
	return close_socket(end, false, true);
}

static bool close_for_relative(struct end *end)
{
	return close_socket(end, true, false);
}

/* A relative that shares the socket by fork begins to use it, as the owner's last word allows. */
static bool inherit(struct end *end)
{
	bool orphaned = process_of(end)->gone;

	if (!end->has_relative || end->outsider || (end->ownership != OWNERSHIP_NONE && !orphaned))
		return false;
	end->outsider = true;
	if (end->ownership == OWNERSHIP_NONE)
		return true;
	if (end->ownership == OWNERSHIP_HAZARD || process_of(peer_of(end))->gone) {
		justify_reset(end);
		anchor_abort((int)number_of(end), false);
	}
	return true;
}

/* Exit, exec and death. */

static bool begin_exit(struct end *end, enum program program, bool heirs)
{
	if (!can_step(end) || end->program != PROGRAM_RUNNING || number_of(end) >= 2)
		return false;
	end->program = program;
	return hand_back(end, REASON_CLOSED, heirs ? URGENCY_FORCED : URGENCY_QUIET);
}

static bool exit_plainly(struct end *end)
{
	return begin_exit(end, PROGRAM_EXITING, end->has_relative);
}

static bool exit_before_relative(struct end *end)
{
	if (end->closed || !begin_exit(end, PROGRAM_EXITING, true))
		return false;
	end->has_relative = true;
	return true;
}

static bool exec_with_socket(struct end *end)
{
	if (end->closed || end->session.epoch.urgency == URGENCY_FORCED || !begin_exit(end, PROGRAM_EXECING, true))
		return false;
	end->execs = true;
	return true;
}

static bool finish_exit(struct end *end, bool delivered)
{
	struct epoch_event event = { .kind = EVENT_EXIT, .delivered = delivered };

	event.heirs = end->session.epoch.urgency == URGENCY_FORCED;
	if (end->engaged ? !stop_waiting(end, event) : delivered)
		return false;
	end->program = PROGRAM_LAST_MOMENT;
	return true;
}

static bool is_ready_to_exit(const struct end *end)
{
	return (end->program == PROGRAM_EXITING || end->program == PROGRAM_EXECING) && has_settled(end);
}

static bool exit_settled(struct end *end)
{
	return is_ready_to_exit(end) && finish_exit(end, false);
}

static bool exit_settled_delivered(struct end *end)
{
	return is_ready_to_exit(end) && finish_exit(end, true);
}

static bool exit_unsettled(struct end *end)
{
	return end->program == PROGRAM_EXITING && can_step(end) && finish_exit(end, false);
}

static bool exit_unsettled_delivered(struct end *end)
{
	return end->program == PROGRAM_EXITING && can_step(end) && finish_exit(end, true);
}

/* An exec that does not keep the socket is an exit until it fails. */
static bool fail_exec(struct end *end)
{
	if (end->program != PROGRAM_LAST_MOMENT || !can_step(end) || end->closed)
		return false;

	bool only_for_exec = !end->has_relative && !end->outsider;

	end->program = PROGRAM_RUNNING;
	end->execs = false;
	return step_with(end, EVENT(EXEC_FAILED, .flag = only_for_exec));
}

/* The peer mends a stream on shared memory, unless a residue is frozen: its replay may be cut short, or lie unread. */
static bool can_be_mended(const struct end *end)
{
	const struct end *peer = peer_of(end);

	if (scenario.durable)
		return !world.link_cut && !end->left_link && !end->has_relative &&
		       end->session.epoch.rx == RX_ON_LINK && peer->session.epoch.rx == RX_ON_LINK &&
		       !end->session.epoch.urgency && end->read == peer->written;
	return on_shm() && !(end->shm.link.tx_frozen && end->shm.link.acked != end->shm.link.written) &&
	       !(peer->shm.link.tx_frozen && peer->shm.link.acked != peer->shm.link.written);
}

static void lose_process(struct end *end)
{
	if ((end->engaged && !can_be_mended(end)) || (end->stepping && end->socket.resets_on_close))
		justify_reset(end);
	/* The splice that took this byte from its pipe has not returned. */
	if (end->session.epoch.unpublished &&
	    (end->session.epoch.tx < TX_FROZEN || end->session.epoch.replayed < end->session.epoch.replay_end))
		end->written--;
	process_let_go(end);
	end->shut[TX] = end->socket.shut[TX];
	end->closed = true;
	end->program = PROGRAM_RUNNING;
	if (!end->outsider && !end->has_relative)
		socket_release(end);
}

static void end_process(struct end *end)
{
	process_of(end)->gone = true;
	process_of(end)->stopped = false;
	for (unsigned number = number_of(end) & 1; number < end_count(); number += 2)
		lose_process(&world.ends[number]);
}

static bool vanish(struct end *end)
{
	if (end->program != PROGRAM_LAST_MOMENT || !is_idle(end))
		return false;
	end->outsider |= end->execs;
	/* A trunk's other stream gets no warning. */
	process_of(end)->killed = scenario.medium == MEDIUM_TRUNK && world.ends[number_of(end) + 2].engaged;
	end_process(end);
	return true;
}

static bool is_mortal(const struct end *end)
{
	return end->engaged && !world.processes[0].killed && !world.processes[1].killed;
}

static bool be_killed(struct end *end)
{
	if (!is_mortal(end))
		return false;
	process_of(end)->killed = true;
	end_process(end);
	return true;
}

static bool be_killed_before_relative(struct end *end)
{
	if (!is_mortal(end) || end->closed)
		return false;
	end->has_relative = true;
	return be_killed(end);
}

/* Bad luck. */

static bool stop(struct end *end)
{
	if (!end->engaged || !is_running(end))
		return false;
	return process_of(end)->stopped = true;
}

static bool resume(struct end *end)
{
	if (!process_of(end)->stopped)
		return false;
	process_of(end)->stopped = false;
	return true;
}

static bool jam_anchor(struct end *end)
{
	if (end->socket.jammed || end->socket.dead || !(end->engaged || peer_of(end)->engaged))
		return false;
	return end->socket.jammed = true;
}

static bool clear_anchor(struct end *end)
{
	if (!end->socket.jammed)
		return false;
	end->socket.jammed = false;
	socket_flow(end);
	return true;
}

static bool time_out(struct end *end)
{
	if (!end->engaged || !socket_is_established(end))
		return false;
	justify_reset(end);
	socket_time_out(end);
	return true;
}

static bool cut_link(struct end *end)
{
	if (on_shm() || number_of(end) || world.link_cut)
		return false;
	return world.link_cut = true;
}

static bool lose_channel(struct end *end)
{
	if (number_of(end) || world.channel_lost)
		return false;
	for (; end < world.ends + end_count(); end++) {
		/* What the kernel has is read first. */
		end->inbox_length = end->promised;
		memset(end->inbox + end->promised, 0, (MOST_NOTICES - end->promised) * sizeof *end->inbox);
		if (on_shm())
			justify_reset(end);
	}
	return world.channel_lost = true;
}

/* A firewall drops the packets of every side connection, and both ends come to give the link up. */
static bool silence_side(struct end *end)
{
	if (on_shm() || number_of(end) || world.channel_silent || world.channel_lost)
		return false;
	return world.channel_silent = world.link_cut = true;
}

static bool time_channel_out(struct end *end)
{
	if (number_of(end) || !world.channel_silent)
		return false;
	world.channel_silent = false;
	lose_channel(end);
	return true;
}

static bool be_declined(struct end *end)
{
	struct end *peer = peer_of(end);

	if (!can_step(end) || end->session.epoch.contact != CONTACT_OFFERED || !can_step(peer) ||
	    peer->session.epoch.contact != CONTACT_OFFERED || peer->session.epoch.mine.flags || peer->shut[TX])
		return false;
	process_let_go(peer);
	peer->ownership = OWNERSHIP_NONE;
	return step_with(end, EVENT(DECLINED, .reason = REASON_NO_PROVIDER));
}

static void upgrade(void)
{
	enum { ROUNDS = 12 };

	for (unsigned round = 0; round < ROUNDS; round++)
		for (struct end *end = world.ends; end < world.ends + end_count(); end++)
			if (!process_act(end) && !greet(end) && !hear(end))
				look(end);
}

void world_begin(void)
{
	memset(&world, 0, sizeof world);
	world.disturbances = scenario.disturbances;
	world.preemptions = scenario.preemptions;
	carrier_open();
	for (struct end *end = world.ends; end < world.ends + end_count(); end++)
		process_engage(end);
	if (scenario.upgraded)
		upgrade();
	carrier_save();
}

// clang-format off
#define MOVE(function, rank) { #function, function, RANK_##rank, false }
#define INTERRUPTION(function, rank) { #function, function, RANK_##rank, true }

/* In the order of their ranks. */
const struct move moves[] = {
	INTERRUPTION(process_act, DUE),
	MOVE(process_keep, DUE),
	MOVE(look, DUE),
	MOVE(greet, DUE),
	MOVE(hear, DUE),
	MOVE(see_channel_end, DUE),
	MOVE(see_link_fail, DUE),
	MOVE(see_hangup, DUE),
	MOVE(deliver_data, DUE),
	MOVE(deliver_credit, DUE),
	MOVE(deliver_frame, DUE),
	MOVE(read_byte, DUE),
	MOVE(read_bytes, DUE),
	MOVE(peek, DUE),
	MOVE(splice_out, DUE),
	MOVE(write_byte, DUE),
	MOVE(splice_byte, DUE),
	MOVE(read_directly, DUE),
	MOVE(write_directly, DUE),
	MOVE(go_past_library, DUE),
	MOVE(inherit, DUE),
	MOVE(exit_settled, DUE),
	MOVE(exit_settled_delivered, DUE),
	MOVE(vanish, DUE),
	MOVE(suspect_peer, TIMER),
	MOVE(grow_impatient, TIMER),
	MOVE(overdue, TIMER),
	MOVE(overdue_delivered, TIMER),
	MOVE(wait_in_vain, TIMER),
	MOVE(exit_unsettled, TIMER),
	MOVE(exit_unsettled_delivered, TIMER),
	MOVE(resume, RECOVERY),
	MOVE(clear_anchor, RECOVERY),
	MOVE(time_channel_out, RECOVERY),
	MOVE(finish_writing, FINALE),
	MOVE(leave_gently, DISTURBANCE),
	MOVE(leave_quietly, DISTURBANCE),
	MOVE(force, DISTURBANCE),
	MOVE(abandon, DISTURBANCE),
	MOVE(abandon_delivered, DISTURBANCE),
	MOVE(shut_down_writing, DISTURBANCE),
	MOVE(shut_down_reading, DISTURBANCE),
	MOVE(close_plainly, DISTURBANCE),
	MOVE(close_abruptly, DISTURBANCE),
	MOVE(close_for_relative, DISTURBANCE),
	MOVE(exit_plainly, DISTURBANCE),
	MOVE(exit_before_relative, DISTURBANCE),
	MOVE(exec_with_socket, DISTURBANCE),
	MOVE(fail_exec, DISTURBANCE),
	INTERRUPTION(be_killed, DISTURBANCE),
	INTERRUPTION(be_killed_before_relative, DISTURBANCE),
	INTERRUPTION(stop, DISTURBANCE),
	MOVE(jam_anchor, DISTURBANCE),
	MOVE(time_out, DISTURBANCE),
	MOVE(cut_link, DISTURBANCE),
	MOVE(lose_channel, DISTURBANCE),
	MOVE(silence_side, DISTURBANCE),
	MOVE(be_declined, DISTURBANCE),
};
// clang-format on
const unsigned move_count = ARRAY_LENGTH(moves);
