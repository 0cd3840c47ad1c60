#include "rstream/stream/stream.h"

#include <fcntl.h>
#include <linux/futex.h>

#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/base/off_switch.h"
#include "rstream/base/sys.h"
#include "rstream/peer/mailbox.h"
#include "rstream/peer/remote/route.h"
#include "rstream/stream/status_table.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/service.h"
#include "rstream/wait/spin.h"

enum { MOST_DOUBLINGS = 8, LONGEST_DRAIN = 64 };

static const uint64_t FIRST_BACK_OFF = 100 * MILLISECOND;

struct stream_owner stream_owner;
struct stream_upgrader stream_upgrader;

static void begin_in_process(struct stream *stream)
{
	stream->own = (struct stream_own){ .row = &status_table_nowhere,
					   .used_at = { 1, 1 },
					   .pooled = { requests_are_allowed() ? 1 : NEVER, LOOKING_CALLS } };
	stream->engagement = (struct stream_engagement){ 0 };
	store_relaxed(&stream->heat, 0);
	store_relaxed(&stream->busy_at, stream->options.eager ? 0 : settings.upgrade_after);
}

void stream_init(struct stream *stream, int fd, bool connector)
{
	stream->inherited = (struct stream_inherited){ .anchor = { fd, connector },
						       .policy.reason = REASON_NOT_BUSY,
						       .options.limits = QUEUE_LIMITS_DEFAULT };
	begin_in_process(stream);
}

void stream_forget(struct stream *stream, int fd)
{
	*stream = (struct stream){ .kernel_calls = stream->kernel_calls, .inherited = stream->inherited };
	stream->anchor.fd = fd;
	stream->share = share_inherited(&stream->share);
	begin_in_process(stream);
	stream_renew_generation(stream, CALLS_UNCLAIMED);
}

void stream_renew_generation(struct stream *stream, uint64_t flags)
{
	store_relaxed(&stream->kernel_calls,
		      (load_relaxed(&stream->kernel_calls) | (CALLS_GENERATION - 1)) + 1 + flags);
}

void stream_unlock(struct stream *stream)
{
	bool last = stream->closed && !stream->waiting.holds && !stream->serviced && !stream_is_engaged(stream);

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
	if (stream->serviced)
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
	uint64_t back_off = FIRST_BACK_OFF << least(stream->retry.failures++, MOST_DOUBLINGS);

	check_held(&stream->lock);
	stream->phase = PHASE_COLD;
	stream->retry.at = (CHECKED_BUILD && settings.test_churn) || reason == REASON_IDLE ? 0 : clock_now() + back_off;
	reason = true_reason(stream, reason);
	if (is_operators_will(reason))
		stream->retry.at = stream->retry.failures = 0;
	stream->retry.wait_until = 0;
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
	if (!stream->policy.pin && !stream->pooled.identified &&
	    anchor_identify(stream->anchor.fd, &stream->anchor.tuple))
		stream->policy.pin = settings_exclude(&stream->anchor.tuple);

	enum reason obstacle = stream->policy.pin ?: audit_kernel(stream) ?: share_obstacle(&stream->share, stream->anchor.fd);

	if (!obstacle && off_switch_is_off())
		obstacle = REASON_SWITCHED_OFF;
	if (obstacle)
		stream_rest(stream, obstacle);
	return !obstacle;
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
	totals_count_bytes(stream_totals_slot(stream), PATH_KERNEL, bytes);
	store_relaxed(&stream->heat, heat);
	return heat >= least(load_relaxed(&stream->busy_at), load_relaxed(&stream->pooled.look_at));
}

void stream_claim(struct stream *stream)
{
	check_held(&stream->lock);
	if (likely(!(load_relaxed(&stream->kernel_calls) & CALLS_UNCLAIMED)))
		return;
	/* The lock stays held, so that no other thread touches the anchor before the owner has left its link. */
	if (!share_claim(&stream->share))
		anchor_abort(stream->anchor.fd, false);
	share_catch_up(&stream->share, stream->anchor.fd);
	stream->kernel_calls &= ~CALLS_UNCLAIMED;
}

void stream_read_options(struct stream *stream)
{
	stream->anchor.nonblocking = sys(fcntl, stream->anchor.fd, F_GETFL) & O_NONBLOCK;
	stream->anchor.timeout[RX] = anchor_timeout(stream->anchor.fd, SO_RCVTIMEO);
	stream->anchor.timeout[TX] = anchor_timeout(stream->anchor.fd, SO_SNDTIMEO);
	stream->anchor.tells_unread = anchor_option(stream->anchor.fd, IPPROTO_TCP, TCP_INQ, 0);
	stream->anchor.user_timeout = anchor_user_timeout(stream->anchor.fd);
}

void stream_move(struct stream *stream, int fd)
{
	bool watched = stream_is_engaged(stream) && stream->serviced && !stream->deferred;

	check_held(&stream->lock);
	if (watched)
		loop_unwatch(stream->anchor.fd);
	stream->anchor.fd = fd;
	if (watched)
		loop_watch(fd, ANCHOR_EVENTS, &stream->source);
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

	totals_count_bytes(stream_totals_slot(stream), stream_path(stream), traffic - stream->attachment.reported);
	report_bytes(stream_path(stream), traffic - stream->attachment.reported);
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

void stream_pin_new(struct stream *stream, enum reason reason)
{
	stream->policy.pin = stream->policy.reason = reason;
}

void stream_hurry(struct stream *stream)
{
	stream->options.eager = true;
	stream->retry.at = stream->retry.failures = 0;
	if (stream->phase == PHASE_COLD && !stream->policy.pin)
		stream->busy_at = 0;
}

void stream_drain_errors(struct stream *stream)
{
	if (!stream->capture.owns_errors || share_pin_of(&stream->share) == REASON_FEATURE)
		return;
	for (int i = 0; i < LONGEST_DRAIN && anchor_receive(stream->anchor.fd, &(char){ 0 }, 1, MSG_ERRQUEUE) >= 0; i++)
		continue;
}

unsigned stream_poll_anchor(struct stream *stream)
{
	unsigned events = anchor_poll(stream->anchor.fd);

	if (!(events & POLLERR) || !stream->capture.owns_errors)
		return events;
	stream_drain_errors(stream);
	return anchor_poll(stream->anchor.fd);
}
