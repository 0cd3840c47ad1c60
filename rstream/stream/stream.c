/* A stream's life outside its epochs: growing busy, resting, being pinned, and closing. */
#include "rstream/stream/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <string.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/base/off_switch.h"
#include "rstream/base/sys.h"
#include "rstream/peer/mailbox.h"
#include "rstream/peer/remote/route.h"
#include "rstream/stream/claim.h"
#include "rstream/stream/enrolment.h"
#include "rstream/stream/services.h"
#include "rstream/stream/status_table.h"
#include "rstream/stream/step.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/service.h"
#include "rstream/wait/spin.h"

enum { MOST_DOUBLINGS = 8 };

static const uint64_t FIRST_BACK_OFF = 100 * MILLISECOND, CLOSE_PATIENCE = SECOND;
static const uint64_t WAKE_UP_TIME = 200 * MICROSECOND, AWAIT_TICK = 20 * MILLISECOND,
		      FREEZE_PATIENCE = 100 * MILLISECOND;

struct stream_owner stream_owner;

void stream_init(struct stream *stream, int fd, bool connector)
{
	memset(&stream->anchor, 0, sizeof *stream - offsetof(struct stream, anchor));
	stream->anchor.fd = fd;
	stream->anchor.connector = connector;
	stream->policy.reason = REASON_NOT_BUSY;
	stream->row = &status_table_nowhere;
	stream->used_at[RX] = stream->used_at[TX] = 1;
	stream->link_calls = stream->reads_in_a_row = stream->close_behind = 0;
	stream->policy.limits = QUEUE_LIMITS_DEFAULT;
	store_relaxed(&stream->heat, 0);
	store_relaxed(&stream->busy_at, settings.upgrade_after);
	shortcut_init(stream);
}

static void renew_generation(struct stream *stream)
{
	store_relaxed(&stream->kernel_calls, (load_relaxed(&stream->kernel_calls) | (CALLS_GENERATION - 1)) + 1);
}

void stream_unlock(struct stream *stream)
{
	bool last = stream->closed && !stream->waiting.holds && !stream->enrolled && !stream_is_engaged(stream);

	if (last) {
		if (stream->anchor.lingering)
			hidden_close(&stream->anchor.fd);
		stream->anchor.fd = -1;
		stream->closed = false; /* a thread with a stale pointer must not free it again */
		status_table_put(&stream->row);
		share_drop(&stream->share);
	}
	unlock(&stream->lock);
	if (last)
		stream_owner.free(stream);
}

void stream_wake(struct stream *stream)
{
	check_held(&stream->lock);
	store_release(&stream->sequence, load_relaxed(&stream->sequence) + 1);
	if (stream->waiting.sleepers) {
		progress_wake(&stream->sequence);
		if (stream->session.link && stream->session.link->futex)
			stream_wake_futex(stream->session.link->futex);
	}
	if (stream->waiting.watchers && link_needs_progress(stream->session.link))
		progress_ring();
	stream_owner.notify(stream);
}

void stream_notify(struct stream *stream)
{
	stream->waiting.edges++;
	stream_wake(stream);
}

void stream_post(struct stream *stream)
{
	if (stream->enrolled)
		loop_post(&stream->job);
}

void stream_post_lazily(struct stream *stream)
{
	if (!stream->queued)
		stream_post(stream);
}

static bool is_in_kernel_tally(const struct stream *stream)
{
	return stream->policy.counted && stream->policy.best_path == PATH_KERNEL;
}

static bool has_sought_in_vain(const struct stream *stream)
{
	return stream->search.retries >= 2 && stream->policy.best_path == PATH_KERNEL;
}

/* A peer that is switched off or behind address translation looks silent, and a denied memfd looks like a shortage. */
static enum reason true_reason(const struct stream *stream, enum reason reason)
{
	bool silence = reason == REASON_NO_PEER || reason == REASON_UPGRADING;

	if (silence && stream->policy.reason == REASON_PEER_OFF)
		return REASON_PEER_OFF;
	if (reason == REASON_NO_PEER && !stream->anchor.connector &&
	    route_is_translated(stream->anchor.fd, &stream->anchor.tuple))
		return REASON_NAT;
	if ((reason == REASON_DESCRIPTORS || reason == REASON_MEMORY) && status_record.facts.obstacle == REASON_SANDBOX)
		return REASON_SANDBOX;
	return reason;
}

static bool is_operators_will(enum reason reason)
{
	return reason == REASON_SWITCHED_OFF || reason == REASON_PEER_OFF;
}

void stream_explain(struct stream *stream, enum reason reason)
{
	check_held(&stream->lock);
	reason = true_reason(stream, reason);
	if (stream->policy.pin)
		reason = stream->policy.pin;
	/* The stream's end is not why it stayed on the kernel, if the peer had time to answer. */
	if (reason == REASON_CLOSED && has_sought_in_vain(stream))
		reason = stream->policy.reason > REASON_UPGRADING ? stream->policy.reason : REASON_NO_PEER;
	store_relaxed(&stream->row->reason, reason);
	if (reason == stream->policy.reason)
		return;
	if (is_in_kernel_tally(stream)) {
		report_retract(stream->policy.reason);
		report_stream(PATH_KERNEL, reason);
	}
	stream->policy.reason = reason;
	if (!stream->session.link && stream->row != &status_table_nowhere)
		log_trace(&stream->anchor.tuple, "on the kernel: %s", reason_words(reason));
}

static bool is_passing(enum reason reason)
{
	return reason == REASON_CLOSED || reason == REASON_IDLE || reason == REASON_SLOW_READER ||
	       reason == REASON_PEER_DIED || reason == REASON_PEER_LEFT || reason == REASON_PRIVILEGES ||
	       reason == REASON_LINK_FAILED || reason == REASON_REQUESTED || reason == REASON_UPGRADING ||
	       reason == REASON_UNREAD || reason == REASON_CUT || is_operators_will(reason);
}

static void enforce_require(struct stream *stream, enum reason reason)
{
	if (!settings.require || is_passing(reason) || stream->closed ||
	    !anchor_identify(stream->anchor.fd, &stream->anchor.tuple))
		return;
	log_alert(&stream->anchor.tuple, "reset, as FABSOCK_REQUIRE is set and %s", reason_words(reason));
	anchor_abort(stream->anchor.fd, true);
}

void stream_rest(struct stream *stream, enum reason reason)
{
	uint64_t back_off = FIRST_BACK_OFF << least(stream->policy.failures++, MOST_DOUBLINGS);

	check_held(&stream->lock);
	stream->phase = PHASE_COLD;
	stream->policy.retry_at =
		(CHECKED_BUILD && settings.test_churn) || reason == REASON_IDLE ? 0 : clock_now() + back_off;
	reason = true_reason(stream, reason);
	if (is_operators_will(reason))
		stream->policy.retry_at = stream->policy.failures = 0;
	stream->policy.wait_until = 0;
	stream->kernel_calls &= ~(CALLS_ENGAGED | CALLS_AWAITED);
	store_relaxed(&stream->busy_at, stream->policy.pin ? NEVER : stream->heat + settings.upgrade_after);
	stream_explain(stream, reason);
	enforce_require(stream, stream->policy.pin ?: reason);
	stream_notify(stream);
	stream_post_lazily(stream);
}

bool stream_may_upgrade(struct stream *stream)
{
	if (stream->row == &status_table_nowhere) {
		uint64_t inode = anchor_inode(stream->anchor.fd);

		if (!inode || !anchor_is_tcp(stream->anchor.fd)) {
			stream->busy_at = NEVER;
			return false;
		}
		stream->anchor.inode = inode;
		stream->row = status_table_get(inode);
	}
	if (!stream->policy.pin)
		stream->policy.pin = share_pin_of(&stream->share) ?: service_ban();
	if (!stream->policy.pin && !stream->shortcut.identified &&
	    anchor_identify(stream->anchor.fd, &stream->anchor.tuple))
		stream->policy.pin = settings_exclude(&stream->anchor.tuple);

	enum reason obstacle = stream->policy.pin ?: audit_kernel(stream) ?: share_obstacle(&stream->share, stream->anchor.fd);

	if (!obstacle && off_switch_is_off())
		obstacle = REASON_SWITCHED_OFF;
	if (obstacle)
		stream_rest(stream, obstacle);
	return !obstacle;
}

static bool may_seek(struct stream *stream)
{
	if (stream->phase != PHASE_COLD || stream->busy_at == NEVER)
		return false;
	store_relaxed(&stream->busy_at, stream->heat + settings.upgrade_after);
	return (!stream->policy.retry_at || clock_now() >= stream->policy.retry_at) && !services_postpone(stream) &&
	       stream_may_upgrade(stream);
}

/* After a slow reader the ends become busy at different times, and one that waited would keep the other idle. */
static bool is_worth_awaiting(const struct stream *stream)
{
	bool out_of_step = stream->policy.reason == REASON_SLOW_READER || stream->policy.reason == REASON_UNREAD ||
			   stream->policy.reason == REASON_NO_PEER || stream->policy.reason == REASON_PEER_OFF;

	return settings.upgrade_wait && (stream->policy.best_path == PATH_KERNEL || !out_of_step);
}

static void begin_search(struct stream *stream)
{
	bool awaited = is_worth_awaiting(stream);

	stream->phase = PHASE_SEEKING;
	store_relaxed(&stream->busy_at, NEVER);
	/* What has failed is likely to fail again, and takes seconds to. */
	if (stream->policy.reason != REASON_NO_PEER && stream->policy.reason != REASON_LINK_FAILED)
		stream_explain(stream, REASON_UPGRADING);
	if (awaited) {
		stream->policy.wait_until = clock_now() + settings.upgrade_wait * MILLISECOND;
		stream->kernel_calls |= CALLS_AWAITED;
	}
	enrolment_add(stream);
}

void stream_become_busy(struct stream *stream, uint64_t kernel_calls)
{
	int saved = errno;

	if (CHECKED_BUILD && settings.test_shortcut && shortcut_force(stream, kernel_calls))
		return;
	guard_enter();
	lock(&stream->lock);
	bool wanted = stream_is_same_socket(stream, kernel_calls) && may_seek(stream);

	unlock(&stream->lock);
	if (wanted) {
		enum reason obstacle = service_acquire();

		lock(&stream->lock);
		if (stream_is_same_socket(stream, kernel_calls) && stream->phase == PHASE_COLD && !stream->policy.pin) {
			if (obstacle)
				stream_rest(stream, obstacle);
			else
				begin_search(stream);
		}
		unlock(&stream->lock);
		if (!obstacle)
			service_release();
	}
	guard_leave();
	errno = saved;
}

static void tally(struct stream *stream, long bytes)
{
	if (!stream->policy.counted) {
		if (!anchor_is_tcp(stream->anchor.fd))
			return;
		if (!atomic_exchange(&stream->policy.counted, true))
			report_stream(PATH_KERNEL, stream->policy.reason);
	}
	report_bytes(PATH_KERNEL, bytes);
}

bool stream_warm(struct stream *stream, long bytes)
{
	uint64_t heat = load_relaxed(&stream->heat) + 1 + bytes / BYTES_AS_ONE_CALL;

	if (unlikely(report_wanted()))
		tally(stream, bytes);
	status_table_count_kernel(bytes);
	store_relaxed(&stream->heat, heat);
	return heat >= load_relaxed(&stream->busy_at);
}

void stream_leave_kernel(struct stream *stream, enum direction direction, uint64_t ticket, long bytes)
{
	uint64_t kernel_calls = load_relaxed(&stream->kernel_calls);

	if (bytes > 0 && (kernel_calls ^ ticket) < CALLS_GENERATION)
		audit_count(&stream->audit, direction, bytes);
	do
		if ((kernel_calls ^ ticket) >= CALLS_GENERATION)
			return;
	while (!atomic_compare_exchange_weak(&stream->kernel_calls, &kernel_calls,
					     kernel_calls - CALLS_ONE(direction)));

	if (unlikely(kernel_calls & CALLS_ENGAGED) && CALLS_IN_KERNEL(kernel_calls, direction) == 1) {
		int saved = errno;

		guard_enter();
		lock(&stream->lock);
		if (stream_is_same_socket(stream, kernel_calls))
			stream_step(stream);
		stream_unlock(stream);
		guard_leave();
		errno = saved;
	}
	if (bytes <= 0)
		return;

	bool busy = stream_warm(stream, bytes);

	if (load_relaxed(&stream->heat) >= load_relaxed(&stream->shortcut.look_at))
		shortcut_look(stream, kernel_calls);
	if (busy)
		stream_become_busy(stream, kernel_calls);
}

void stream_claim(struct stream *stream)
{
	check_held(&stream->lock);
	if (likely(!(load_relaxed(&stream->kernel_calls) & CALLS_UNCLAIMED)))
		return;
	/* The lock stays held, so that no other thread touches the anchor before the owner has left its link. */
	if (!share_claim(&stream->share))
		anchor_abort(stream->anchor.fd, false);
	claim_catch_up(stream);
	stream->kernel_calls &= ~CALLS_UNCLAIMED;
}

void stream_hand_back(struct stream *stream, enum reason reason, enum urgency urgency)
{
	check_held(&stream->lock);
	shortcut_withdraw(stream, reason);
	if (stream->phase == PHASE_SEEKING)
		stream_rest(stream, reason);
	if (!stream_is_engaged(stream))
		return;
	if (urgency == URGENCY_FORCED && !stream->timers.forced_since)
		stream->timers.forced_since = clock_now();
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_LEAVE, .reason = reason, .urgency = urgency });
}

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
			stream_stop_waiting(stream,
					    (struct epoch_event){ .kind = EVENT_ABANDON, .reason = REASON_CLOSED });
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
	probe_stop(stream, reason == REASON_FEATURE);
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
	while (stream->policy.wait_until && stream->route[direction] == ROUTE_KERNEL && !stream->session.epoch.urgency)
		if (!await_event(stream, stream->policy.wait_until))
			stream->policy.wait_until = 0;
	if (!stream->policy.wait_until)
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

void stream_read_options(struct stream *stream)
{
	stream->anchor.nonblocking = sys(fcntl, stream->anchor.fd, F_GETFL) & O_NONBLOCK;
	stream->anchor.timeout[RX] = anchor_timeout(stream->anchor.fd, SO_RCVTIMEO);
	stream->anchor.timeout[TX] = anchor_timeout(stream->anchor.fd, SO_SNDTIMEO);
	stream->anchor.tells_unread = anchor_tells_unread(stream->anchor.fd);
	stream->anchor.user_timeout = anchor_user_timeout(stream->anchor.fd);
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
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_SHUTDOWN, .count = directions });
	stream_notify(stream);
	if (how != SHUT_RD)
		await_last_freeze(stream);
	return state == TCP_CLOSE ? -ENOTCONN : 0;
}

void stream_move(struct stream *stream, int fd)
{
	bool watched = stream_is_engaged(stream) && stream->enrolled && !stream->unwatched;

	check_held(&stream->lock);
	if (watched)
		loop_unwatch(stream->anchor.fd);
	stream->anchor.fd = fd;
	if (watched)
		loop_watch(fd, ANCHOR_EVENTS, &stream->source);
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

	if (!stream_is_steady(stream, TX) || !link->tail || now < resume_at)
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
	stream_step_with(stream, (struct epoch_event){ .kind = EVENT_CLOSE,
						       .heirs = heirs,
						       .in_call = stream->waiting.closed_in_call ||
								  anchor_unread(stream->anchor.fd),
						       .flag = !heirs && asks_for_reset(stream) });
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

void stream_await_own_part(struct stream *stream, uint64_t deadline)
{
	while (!owes_peer_nothing(stream) && clock_left(deadline))
		await_event(stream, least(deadline, clock_now() + MILLISECOND));
}

static void leave_at_once(struct stream *stream)
{
	stream_await_own_part(stream, clock_now() + CLOSE_PATIENCE);
	stream_stop_waiting(stream, (struct epoch_event){ .kind = EVENT_ABANDON, .reason = REASON_CLOSED });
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
	shortcut_close(stream);
	services_note_remote_life(stream);
	if (stream->phase == PHASE_SEEKING)
		stream_rest(stream, REASON_CLOSED);
	/* As in the kernel, a call that waits keeps the connection open. */
	if (!stream->waiting.holds || !linger(stream))
		finish_closing(stream);
	else
		stream->waiting.closing_later = true;

	uint64_t flags = stream->kernel_calls & CALLS_ENGAGED;

	renew_generation(stream);
	stream->kernel_calls |= stream_is_engaged(stream) ? flags : 0;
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

void stream_forget(struct stream *stream, int fd)
{
	struct fork_share share = share_inherited(&stream->share);
	enum reason pin = stream->policy.pin;
	bool eager = stream->policy.eager, counted = stream->policy.counted, exclusive = stream->policy.exclusive;
	uint32_t window = stream->policy.largest_window;
	struct queue_limits limits = stream->policy.limits;
	enum reason reason = stream->policy.reason;
	enum path path = stream->policy.best_path;
	struct probe probe = stream->probe;
	struct audit audit = stream->audit;
	struct tuple tuple = stream->anchor.tuple;
	bool refilled = stream->anchor.refilled;
	uint64_t received = stream->bytes.link[RX], sent = stream->bytes.link[TX];

	memset(stream, 0, offsetof(struct stream, kernel_calls));
	stream->job.posted = false;
	stream->timer.slot = 0;
	stream_init(stream, fd, stream->anchor.connector);
	renew_generation(stream);
	stream->kernel_calls |= CALLS_UNCLAIMED;
	stream->share = share;
	stream->probe = probe;
	stream->audit = audit;
	stream->anchor.refilled = refilled;
	if (refilled)
		stream->anchor.tuple = tuple;
	stream->policy.pin = pin;
	stream->policy.eager = eager;
	stream->policy.exclusive = exclusive;
	stream->policy.largest_window = window;
	stream->policy.limits = limits;
	stream->policy.counted = counted;
	stream->policy.reason = reason;
	stream->policy.best_path = path;
	stream->bytes.link[RX] = received;
	stream->bytes.link[TX] = sent;
	if (eager)
		stream->busy_at = 0;
}

void stream_wake_futex(_Atomic uint32_t *futex)
{
	*futex = 0;
	sys(futex, futex, FUTEX_WAKE, INT32_MAX);
}

void stream_ring_peer(struct stream *stream)
{
	uint32_t doorbells = stream->session.link->doorbells_due;

	stream->session.link->doorbells_due = 0;
	spin_record.woke_peer |= doorbells & LINK_FUTEX;
	if (doorbells & ~LINK_FUTEX && stream->attachment.peer)
		spin_record.woke_peer |=
			mailbox_ring(stream->attachment.peer, doorbells, stream->attachment.peer_handle);
	if (doorbells & LINK_FUTEX)
		stream_wake_futex(stream->session.link->peer_futex);
}

void stream_report(struct stream *stream)
{
	uint64_t traffic = stream->session.link->written + stream->session.link->consumed;

	if (!report_wanted())
		return;
	report_bytes(settings.transports[stream->attachment.transport].path, traffic - stream->attachment.reported);
	stream->attachment.reported = traffic;
}

void stream_leave_peer(struct stream *stream)
{
	struct attachment *attachment = &stream->attachment;

	if (!attachment->peer)
		return;
	peer_free_slot(attachment->peer, attachment->handle);
	attachment->peer = NULL;
	stream_post_lazily(stream);
}
