#include "rstream/stream/release.h"

#include <errno.h>
#include <linux/futex.h>

#include "rstream/base/guard.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"
#include "rstream/stream/timers.h"

static const uint64_t CLOSE_PATIENCE = SECOND, FREEZE_PATIENCE = 100 * MILLISECOND;
static const uint64_t WAKE_UP_TIME = 200 * MICROSECOND, AWAIT_TICK = 20 * MILLISECOND;

static bool await_event(struct stream *stream, uint64_t deadline)
{
	uint32_t seen = stream->sequence;
	uint64_t left = least(clock_left(deadline), SECOND);
	struct timespec timeout = clock_timespec(left);

	if (!left)
		return false;
	stream->waiting.holds++;
	stream->waiting.sleepers++;
	unlock(&stream->lock);
	sys(futex, &stream->sequence, FUTEX_WAIT_PRIVATE, seen, &timeout);
	lock(&stream->lock);
	stream->waiting.sleepers--;
	stream_let_go(stream);
	return true;
}

bool stream_await_release(struct stream *stream, uint64_t deadline)
{
	bool forced = deadline == NEVER;

	if (forced && stream_is_engaged(stream)) {
		if (stream->session.epoch.urgency != URGENCY_FORCED)
			stream_hand_back(stream, REASON_REQUESTED, URGENCY_FORCED);
		deadline = clock_now() + ABANDON_AFTER;
	}
	while (stream_is_engaged(stream) && !epoch_is_settled(&stream->session.epoch)) {
		if (!clock_left(deadline) && !forced)
			return false;
		if (!clock_left(deadline))
			stream_stop_waiting(stream, EVENT(ABANDON, .reason = REASON_CLOSED));
		/* The service thread does this too, unless it has let the stream go. */
		else if (!guard.vforked)
			timers_overdue(stream, clock_now());
		if (stream_is_engaged(stream) && !epoch_is_settled(&stream->session.epoch))
			await_event(stream, clock_now() + AWAIT_TICK);
	}
	return true;
}

void stream_begin_pin(struct stream *stream, enum reason reason)
{
	stream_claim(stream);
	if (!stream->policy.pin)
		stream->policy.pin = reason;
	if (stream->capture.unsettled)
		stream_drain_errors(stream);
	/* The program may be about to use the error queue. */
	if (reason == REASON_FEATURE)
		stream->capture.owns_errors = false;
	lease_end_probe(stream);
	share_pin(&stream->share, reason);
	stream_explain(stream, reason);
	stream_hand_back(stream, reason, URGENCY_FORCED);
}

void stream_pin(struct stream *stream, enum reason reason)
{
	stream_begin_pin(stream, reason);
	stream_await_release(stream, NEVER);
}

void stream_await_upgrade(struct stream *stream, enum direction direction)
{
	while (stream->retry.wait_until && stream->route[direction] == ROUTE_KERNEL && !stream->session.epoch.urgency)
		if (!await_event(stream, stream->retry.wait_until))
			stream->retry.wait_until = 0;
	if (!stream->retry.wait_until)
		stream->kernel_calls &= ~CALLS_AWAITED;
}

bool stream_await_freeze(struct stream *stream)
{
	if (!session_is_about_to_freeze(&stream->session, stream->route[TX]))
		return false;

	uint64_t deadline = clock_now() + FREEZE_PATIENCE;

	stream->attachment.write_waits = true;
	stream_step(stream);
	while (session_is_about_to_freeze(&stream->session, stream->route[TX]))
		if (!await_event(stream, deadline))
			return false;
	return true;
}

/* A close or shutdown that has returned must outlive the process. A freeze waits only for our own service thread. */
static void await_last_freeze(struct stream *stream)
{
	uint64_t deadline = clock_now() + CLOSE_PATIENCE;

	while (stream_is_engaged(stream) && stream->session.epoch.tx < TX_FROZEN && !guard.vforked &&
	       !loop_is_this_thread())
		if (!await_event(stream, deadline))
			return;
}

int stream_shutdown(struct stream *stream, int how)
{
	int state = anchor_state(stream->anchor.fd);
	unsigned directions = (how != SHUT_WR ? 1 << RX : 0) | (how != SHUT_RD ? 1 << TX : 0);

	stream->policy.pin = stream->policy.pin ?: REASON_CLOSED;
	stream_step_with(stream, EVENT(SHUTDOWN, .count = directions));
	stream_notify(stream);
	if (how != SHUT_RD)
		await_last_freeze(stream);
	return state == TCP_CLOSE ? -ENOTCONN : 0;
}

/* The lock keeps an upgrade from beginning only until the anchor shows the shutdown. */
void stream_before_shutdown(struct stream *stream)
{
	if (!stream->policy.pin && (stream->phase == PHASE_SEEKING || stream->heat))
		stream->policy.pin = stream->policy.reason == REASON_NOT_BUSY ? REASON_NOT_BUSY : REASON_CLOSED;
	stream_hand_back(stream, REASON_CLOSED, URGENCY_GENTLE);
}

/* Keeps the anchor open past the program's close. */
static bool linger(struct stream *stream)
{
	int copy = stream->anchor.lingering ? stream->anchor.fd : hidden_copy(stream->anchor.fd);

	if (copy < 0)
		return false;
	stream_move(stream, copy);
	stream->anchor.lingering = true;
	return true;
}

/* The reader is likely to be just about to take our last bytes from the link, which is cheaper than a replay. */
static void let_reader_finish(struct stream *stream)
{
	static _Atomic uint64_t resume_at; /* so that closing many slow streams stays quick */
	struct link *link = stream->session.link;
	uint64_t now = clock_now();

	if (!stream_is_steady(stream, TX) || !link_has_exact_credit(link) || now < resume_at)
		return;
	for (link->ops->refresh_tx(link); link->acked != link->written; link->ops->refresh_tx(link)) {
		if (!clock_left(now + WAKE_UP_TIME)) {
			resume_at = now + 50 * WAKE_UP_TIME;
			return;
		}
		sys(sched_yield);
	}
}

static bool asks_for_reset(const struct stream *stream)
{
	struct linger own =
		stream->session.epoch.done.reset_at_close ? stream->session.linger : anchor_linger(stream->anchor.fd);

	return own.l_onoff && !own.l_linger;
}

static void close_epoch(struct stream *stream)
{
	bool heirs = stream->share.cell;

	cork_push(stream);
	let_reader_finish(stream);
	stream->timers.forced_since = clock_now();
	stream_step_with(stream, EVENT(CLOSE, .heirs = heirs,
				       .in_call = stream->waiting.closed_in_call || anchor_unread(stream->anchor.fd),
				       .flag = !heirs && asks_for_reset(stream)));
	await_last_freeze(stream);
}

/* The peer need not answer. A relative that reads on needs only that the peer's kernel has our notice. */
static bool owes_peer_nothing(struct stream *stream)
{
	struct peer *peer = stream->attachment.peer;

	if (!stream_is_engaged(stream))
		return true;
	return epoch_is_tx_done(&stream->session.epoch) &&
	       (!stream->share.cell || !stream->session.link->consumed || !peer || peer_will_hear(peer));
}

static void await_own_part(struct stream *stream, uint64_t deadline)
{
	while (!owes_peer_nothing(stream) && clock_left(deadline))
		await_event(stream, least(deadline, clock_now() + MILLISECOND));
}

static void leave_at_once(struct stream *stream)
{
	await_own_part(stream, clock_now() + CLOSE_PATIENCE);
	stream_stop_waiting(stream, EVENT(ABANDON, .reason = REASON_CLOSED));
}

static void finish_closing(struct stream *stream)
{
	if (stream_is_engaged(stream))
		close_epoch(stream);
	if (stream_is_engaged(stream) && !linger(stream))
		leave_at_once(stream);
	if (stream_is_engaged(stream))
		anchor_close_at_once(stream->anchor.fd);
	else if (stream->anchor.lingering)
		hidden_close(&stream->anchor.fd);
	else
		stream->anchor.fd = -1;
}

void stream_close(struct stream *stream)
{
	check_held(&stream->lock);
	stream->closed = true;
	stream->waiting.closed_in_call =
		CALLS_IN_KERNEL(stream->kernel_calls, RX) || CALLS_IN_KERNEL(stream->kernel_calls, TX);
	if (!stream->policy.pin)
		stream->policy.pin = stream->policy.reason == REASON_NONE || stream->policy.reason == REASON_UPGRADING
					     ? REASON_CLOSED
					     : stream->policy.reason;
	lease_drop(stream);
	stream_post_lazily(stream);
	stream_upgrader.closed(stream);
	if (stream->phase == PHASE_SEEKING)
		stream_rest(stream, REASON_CLOSED);
	/* As in the kernel, a call that waits keeps the connection open. */
	if (!stream->waiting.holds || !linger(stream))
		finish_closing(stream);
	else
		stream->waiting.closing_later = true;
	stream_renew_generation(stream, stream_is_engaged(stream) ? CALLS_ENGAGED : 0);
}

void stream_let_go(struct stream *stream)
{
	check_held(&stream->lock);
	if (--stream->waiting.holds == 0 && stream->waiting.closing_later) {
		stream->waiting.closing_later = false;
		finish_closing(stream);
	}
}

void stream_cancel_hold(void *pointer)
{
	struct stream *stream = pointer;

	lock(&stream->lock);
	stream_let_go(stream);
	stream_unlock(stream);
}

void stream_mark_for_exec(struct stream *stream)
{
	stream->attachment.forced_before_exec = stream->session.epoch.urgency == URGENCY_FORCED;
}

/* Whether another process, or the next program, may read the socket when this one is gone. */
static bool has_heirs(const struct stream *stream)
{
	return stream->share.cell || stream->session.epoch.urgency == URGENCY_FORCED;
}

void stream_await_exit(struct stream *stream, uint64_t began)
{
	if (stream_is_engaged(stream))
		stream_await_release(stream, began + (has_heirs(stream) ? SHARED_EXIT_PATIENCE : EXIT_PATIENCE));
	await_own_part(stream, began + SHARED_EXIT_PATIENCE);
}

/* A relative that may never turn up is not worth a reset now: it finds the mark of hazard, and resets then. */
static bool must_leave_anchor_exact(struct stream *stream)
{
	struct peer *peer = stream->attachment.peer;

	if (stream->session.epoch.urgency == URGENCY_FORCED)
		return true;
	return stream->share.cell && (stream->session.epoch.shared_offsets || (peer && peer_will_hear(peer)));
}

void stream_exit(struct stream *stream)
{
	if (!stream_is_engaged(stream))
		return;
	stream_report(stream);
	stream_stop_waiting(stream, EVENT(EXIT, .heirs = must_leave_anchor_exact(stream)));
}

void stream_exec_failed(struct stream *stream)
{
	bool only_for_exec = !stream->attachment.forced_before_exec && !stream->share.cell;

	if (!stream_is_engaged(stream))
		return;
	stream_claim(stream);
	stream->timers.forced_since = 0;
	stream_step_with(stream, EVENT(EXEC_FAILED, .flag = only_for_exec));
}
