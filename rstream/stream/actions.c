#include "rstream/stream/actions.h"

#include <errno.h>
#include <linux/futex.h>
#include <netinet/tcp.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/guard.h"
#include "rstream/base/log.h"
#include "rstream/base/sys.h"
#include "rstream/link/shm/shm.h"
#include "rstream/link/transport.h"
#include "rstream/peer/mailbox.h"
#include "rstream/stream/attachment.h"
#include "rstream/stream/claim.h"
#include "rstream/stream/governing.h"
#include "rstream/stream/keeper.h"
#include "rstream/stream/refill.h"
#include "rstream/stream/status_table.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/service.h"
#include "rstream/wait/spin.h"

/* With more than this in the anchor's queue, a full window might not fit behind it. */
enum { MOST_QUEUED_AT_START = 16 << 10 };
enum { FEWEST_BYTES_TOLD = 4096 };

static const uint64_t LONG_STAY = 5 * SECOND;

/* Fills in the result and returns true, or returns false when the action cannot be done now. */
typedef bool action_function(struct stream *stream, const struct link_view *view, struct epoch_event *result);

static unsigned apply(struct stream *stream, const struct epoch_event *event)
{
	struct link_view view = link_view(stream->link);

	check_held(&stream->lock);
	return epoch_step(&stream->epoch, event, &view);
}

void stream_record(struct stream *stream, struct epoch_event event)
{
	apply(stream, &event);
}

void stream_record_leave(struct stream *stream, enum reason reason)
{
	stream_record(stream, (struct epoch_event){ .kind = EVENT_LEAVE, .reason = reason, .urgency = URGENCY_GENTLE });
}

void stream_save_error(struct stream *stream, long result)
{
	/* The kernel repeats EPIPE by itself. */
	if (result < 0 && result != -EAGAIN && result != -EPIPE && result != -ENOTCONN)
		stream_record(stream, (struct epoch_event){ .kind = EVENT_ANCHOR_ERROR, .count = -result });
}

void stream_wake_futex(_Atomic uint32_t *futex)
{
	*futex = 0;
	sys(futex, futex, FUTEX_WAKE, INT32_MAX);
}

void stream_ring_peer(struct stream *stream)
{
	uint32_t doorbells = stream->link->doorbells_due;

	stream->link->doorbells_due = 0;
	spin_record.woke_peer |= doorbells & LINK_FUTEX;
	if (doorbells & ~LINK_FUTEX && stream->attachment.peer)
		spin_record.woke_peer |=
			mailbox_ring(stream->attachment.peer, doorbells, stream->attachment.peer_handle);
	if (doorbells & LINK_FUTEX)
		stream_wake_futex(stream->link->peer_futex);
}

/* A notice that lies in the link needs no service thread; the message then only draws attention. */
void stream_tell(struct stream *stream)
{
	struct attachment *attachment = &stream->attachment;
	struct message message = { .type = MESSAGE_NOTICE, .to = attachment->peer_handle, .bytes = { 0 } };

	check_held(&stream->lock);
	message.notice = stream->epoch.mine;
	if (stream->link->ops->post_notice)
		stream->link->ops->post_notice(stream->link, &message.notice);
	if (shortcut_tell(stream) || !attachment->peer || !attachment->peer_handle)
		return;
	/* A write that follows our start must outlive the process, and so must the news of that start. */
	bool starting = stream->link->durable && message.notice.flags & ~stream->epoch.done.flags & NOTICE_STARTED;

	if (starting || stream->epoch.urgency || epoch_is_shut(&stream->epoch, TX))
		peer_send(attachment->peer, &message);
	else
		peer_send_soon(attachment->peer, &message);
}

static void fetch_notice(struct stream *stream)
{
	struct link *link = stream->link;
	struct notice notice;

	if (link->ops->fetch_notice && link->state == LINK_UP &&
	    link->ops->fetch_notice(link, stream->epoch.theirs.flags, &notice)) {
		shortcut_find_handle(stream);
		stream_record(stream, (struct epoch_event){ .kind = EVENT_NOTICE, .notice = &notice });
	}
}

bool stream_has_anchor(const struct stream *stream)
{
	return anchor_inode(stream->anchor.fd) == stream->anchor.inode;
}

static bool publish_ownership(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	result->kind = EVENT_OWNERSHIP_PUBLISHED;
	share_set_ownership(&stream->share, epoch_ownership(&stream->epoch, view), stream->share.peer);
	claim_catch_up(stream);
	return true;
}

static bool seal_rx(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view, (void)result;
	stream->link->ops->seal_rx(stream->link);
	/* The writer may have started since the last look. */
	fetch_notice(stream);
	return true;
}

static bool freeze_rx(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	*result = (struct epoch_event){ .kind = EVENT_RX_FROZEN, .count = stream->link->ops->freeze_rx(stream->link) };
	fetch_notice(stream);
	return true;
}

static bool claim_salvage(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	*result = (struct epoch_event){ .kind = EVENT_SALVAGE_CLAIMED, .flag = link_claim(stream->link, RX) };
	return true;
}

static bool count_read(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	result->kind = EVENT_READ_COUNTED;
	if (CALLS_IN_KERNEL(stream->kernel_calls, RX) || stream_owner.waits_on_anchor(stream) ||
	    !anchor_count_read(stream->anchor.fd, &result->count))
		return false;
	if (!audit_start(stream, RX, result->count))
		result->kind = EVENT_LOOK;
	return true;
}

/* A start that holds stops the writer until the reader reads. A burst is spared that: its queue soon drains. */
static bool may_wait_for_shorter_queue(struct stream *stream, uint64_t written)
{
	struct attachment *attachment = &stream->attachment;

	attachment->crowded_at = attachment->crowded_at ?: written;
	return !stream->policy.wait_until && written - attachment->crowded_at < LINK_WINDOW;
}

static void announce_start(struct stream *stream, uint64_t offset)
{
	const struct transport *transport = &settings.transports[stream->attachment.transport];
	enum reason passed_over = stream->policy.transport_reason;

	if (stream->policy.best_path == PATH_KERNEL) {
		if (atomic_exchange(&stream->policy.counted, true))
			report_retract(stream->policy.reason);
		report_stream(transport->path, REASON_NONE);
	}
	stream->policy.best_path = transport->path;
	status_table_enter(stream->row, transport);
	/* Most hosts have no RDMA device, and nothing is wrong with them. */
	stream_explain(stream, passed_over == REASON_NO_PROVIDER ? REASON_NONE : passed_over);
	log_trace(&stream->anchor.tuple, "on %s from offset %lu", path_name(transport->path), (unsigned long)offset);
}

static bool count_written(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	uint64_t queued;

	(void)view;
	if (CALLS_IN_KERNEL(stream->kernel_calls, TX) ||
	    !anchor_count_written(stream->anchor.fd, stream->anchor.connector, &result->count, &queued))
		return false;
	if (!audit_start(stream, TX, result->count))
		return true;
	result->kind = EVENT_WRITTEN_COUNTED;
	result->flag = queued > MOST_QUEUED_AT_START;
	if (result->flag && may_wait_for_shorter_queue(stream, result->count))
		return false;
	/* The reader needs these bytes first, and no later write will push them out. */
	if (queued)
		anchor_push(stream->anchor.fd);
	if (stream->epoch.shared_offsets)
		store_relaxed(&shm_of(stream->link)->tx->notice[SHM_NOTICE_DESCRIPTOR], stream->anchor.fd);
	announce_start(stream, result->count);
	return true;
}

/*
 * A reader that has stopped waiting for us counts on our replaying no more than its notice asks for. An anchor that was
 * reset takes no replay, and a blocked writer would spin on its POLLHUP with the lock that the news needs.
 */
static bool must_hear_first(const struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;

	return !epoch->shared_offsets && stream->link->written && !epoch_is_broken(epoch) && stream->attachment.peer &&
	       peer_has_news(stream->attachment.peer) && !(anchor_poll(stream->anchor.fd) & POLLHUP);
}

/* Bytes with no prefix may be a sign of a call that passed the writer's library by, so they wait for its notice a
 * while. */
static bool find_replay(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	const struct epoch *epoch = &stream->epoch;
	int fd = stream->anchor.fd;
	unsigned events = anchor_poll(fd);
	struct prefix prefix;
	uint64_t received;
	long length = events & POLLIN && anchor_unread(fd) ? anchor_peek(fd, &prefix, sizeof prefix) : 0;

	if (length > 0 ? epoch->rx == RX_READY : !(events & POLLRDHUP))
		return false;
	if (length <= 0) {
		anchor_count_received(fd, &received);
		/* The kernel counts a FIN as a byte. */
		result->flag = received == epoch->anchor_read + 1;
		result->kind = result->flag ? EVENT_BARE_REPLAY_FOUND : EVENT_ANCHOR_FAILED;
		return result->flag || events & POLLHUP;
	}
	bool matches = view->consumed && !memcmp(&prefix, &epoch->theirs.tag, least(length, sizeof prefix.tag));

	if (matches && length == sizeof prefix) {
		stream->attachment.found = (struct notice){ prefix.flags, prefix.reason, .consumed = prefix.consumed,
							    .from = prefix.from, .to = prefix.to };
		*result = (struct epoch_event){ .kind = EVENT_PREFIX_FOUND, .notice = &stream->attachment.found };
		return true;
	}
	/* A prefix that is cut short can be followed only by a reset. */
	result->kind = matches && anchor_state(fd) == TCP_CLOSE ? EVENT_ANCHOR_FAILED : EVENT_BARE_REPLAY_FOUND;
	return epoch->urgency && (!matches || events & POLLRDHUP);
}

static bool clear_error(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	anchor_take_error(stream->anchor.fd);
	result->kind = EVENT_ERROR_CLEARED;
	return true;
}

/*
 * A replay that nobody needs yet does harm. On a cut anchor it keeps the program's keep-alive from running. A dead
 * peer's kernel answers it with a reset, and drops the bytes and the FIN that it has still to deliver. In a partition
 * the reader may be asking for an exact replay, and has to reset the stream if it gets another.
 */
static bool may_put_off_freeze(struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	const struct link *link = stream->link;
	bool cut = epoch->reason == REASON_CUT && (link->state == LINK_UP || link->acked == link->written);
	/* A firewall can end the channel too. How the link ends tells which it was. */
	bool dead = link->state == LINK_UP ? link->tells_of_death && epoch->contact == CONTACT_LOST
					   : link->failure == REASON_PEER_DIED;

	return !epoch->shared_offsets && (cut || dead || timers_await_reader(stream)) &&
	       epoch->urgency == URGENCY_GENTLE && !epoch->shutdowns_asked && !(epoch->theirs.flags & NOTICE_STOP) &&
	       !stream->attachment.write_waits && !(anchor_poll(stream->anchor.fd) & POLLRDHUP);
}

static bool freeze_tx(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	if (may_put_off_freeze(stream))
		return false;
	if (must_hear_first(stream)) {
		stream_post(stream);
		return false;
	}
	/* Our prefix leaves BARE out, so it must not overtake the notice that has it. */
	if (stream->epoch.mine.flags & ~stream->epoch.done.flags & NOTICE_BARE && stream->epoch.reason == REASON_UNREAD)
		stream_tell(stream);
	link_freeze_tx(stream->link);
	result->kind = EVENT_TX_FROZEN;
	return true;
}

static bool claim_replay(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	if ((stream->epoch.replayed != stream->epoch.replay_end || stream->epoch.prefix_left) &&
	    !stream_has_anchor(stream))
		result->kind = EVENT_REPLAY_FAILED;
	else if (!audit_writes(stream))
		result->kind = EVENT_WRITTEN_UNSEEN;
	else
		*result = (struct epoch_event){ .kind = EVENT_REPLAY_CLAIMED, .flag = link_claim(stream->link, TX) };
	return true;
}

static bool replay(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	struct epoch *epoch = &stream->epoch;
	struct link *link = stream->link;
	size_t length = epoch->prefix_left ?: epoch->replay_end - epoch->replayed;

	epoch->prefix.tag = epoch->mine.tag;

	const uint8_t *bytes = epoch->prefix_left ? (const uint8_t *)(&epoch->prefix + 1) - length
						  : link_tx_span(link, epoch->replayed, &length);
	/* In one packet with the first bytes, so that a death in between cannot deliver the prefix alone. */
	bool more = epoch->prefix_left && epoch->replayed != epoch->replay_end;
	long sent = anchor_replay(stream->anchor.fd, bytes, length, more);
	bool retrying = stream->attachment.replay_refused;

	(void)view;
	/* The anchor lives on after these, so giving up would leave a gap ahead of the next write. */
	stream->attachment.replay_refused = sent == -ENOBUFS || sent == -ENOMEM;
	if (stream->attachment.replay_refused && !retrying)
		stream_post(stream);
	if (sent == -EAGAIN || stream->attachment.replay_refused)
		return false;
	stream_save_error(stream, sent);
	audit_count(&stream->audit, TX, sent > 0 ? sent : 0);
	/* A killed reader's kernel sent a FIN, where with these bytes unread it would have sent a reset. */
	if (sent > 0 && epoch->reason == REASON_PEER_DIED && epoch->shared_offsets &&
	    anchor_poll(stream->anchor.fd) & POLLERR)
		stream_save_error(stream, -ECONNRESET);
	*result = (struct epoch_event){ .kind = sent < 0 ? EVENT_REPLAY_FAILED : EVENT_REPLAYED, .count = sent };
	return true;
}

static bool discard(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	uint64_t overlap = epoch_overlap(&stream->epoch, view);
	long taken = anchor_discard(stream->anchor.fd, overlap);

	stream_save_error(stream, taken);
	audit_count(&stream->audit, RX, taken > 0 ? taken : 0);
	/* An anchor that has ended repeats nothing more. */
	*result = (struct epoch_event){ .kind = EVENT_ANCHOR_READ, .count = taken > 0 ? (uint64_t)taken : overlap };
	return taken != -EAGAIN;
}

static bool check_landing(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	result->kind = EVENT_LANDED;
	return anchor_unread(stream->anchor.fd) >= epoch_landing(&stream->epoch);
}

/* What has come ahead of the fence is the writer's own replay, and not its death or its heir's bytes. */
static bool is_exact_replay(struct stream *stream)
{
	bool ended = anchor_poll(stream->anchor.fd) & POLLRDHUP;

	fetch_notice(stream);
	if (epoch_wants_fence(&stream->epoch))
		return !ended && shm_of(stream->link)->rx->tail & SHM_REPLAYED;
	anchor_unfence(stream->anchor.fd, stream->attachment.minimum_hops);
	return true;
}

static bool fence(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	const struct epoch *epoch = &stream->epoch;
	uint64_t received;

	(void)view;
	*result = (struct epoch_event){ .kind = EVENT_FENCED, .flag = true };
	if (!epoch_wants_fence(epoch)) {
		anchor_unfence(stream->anchor.fd, stream->attachment.minimum_hops);
		return true;
	}
	/* A replay that came in ahead of the fence would be read as it is. */
	result->flag = anchor_fence(stream->anchor.fd, stream->attachment.minimum_hops) &&
		       anchor_count_received(stream->anchor.fd, &received) && received <= epoch->theirs.start;
	if (!result->flag && epoch->shared_offsets && anchor_is_fenced(stream->anchor.fd))
		result->flag = is_exact_replay(stream);
	return true;
}

static bool keep(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	*result = (struct epoch_event){ .kind = EVENT_KEPT, .flag = keeper_add(stream) };
	return true;
}

static bool refill(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	result->kind = EVENT_REFILLED;
	return !stream_has_anchor(stream) || refill_anchor(stream);
}

static bool reset(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	if (stream_has_anchor(stream))
		anchor_abort(stream->anchor.fd, stream->epoch.urgency < URGENCY_QUIET);
	result->kind = EVENT_RESET;
	return true;
}

/* A notice for each small read would fill a stopped peer's channel, and the last one could not be delivered. */
static bool is_worth_telling(const struct epoch *epoch, const struct link_view *view)
{
	return epoch->done.flags != epoch->mine.flags || view->consumed == view->received ||
	       epoch->mine.consumed - epoch->done.consumed >= FEWEST_BYTES_TOLD;
}

static bool tell(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	if (!is_worth_telling(&stream->epoch, view))
		return false;
	stream_tell(stream);
	result->kind = EVENT_TOLD;
	return true;
}

static bool shut_down(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	static const int how[] = { [1 << RX] = SHUT_RD, [1 << TX] = SHUT_WR, [1 << RX | 1 << TX] = SHUT_RDWR };

	(void)view;
	sys(shutdown, stream->anchor.fd, how[epoch_shutdowns(&stream->epoch)]);
	result->kind = EVENT_SHUT_DOWN;
	return true;
}

static bool prepare_close(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	if (epoch_resets_at_close(&stream->epoch, view))
		stream->attachment.linger = anchor_set_linger(stream->anchor.fd, (struct linger){ .l_onoff = 1 });
	else
		anchor_set_linger(stream->anchor.fd, stream->attachment.linger);
	result->kind = EVENT_CLOSE_PREPARED;
	return true;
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

static bool detach(struct stream *stream, const struct link_view *view, struct epoch_event *result)
{
	(void)view;
	stream_leave_peer(stream);
	result->kind = EVENT_DETACHED;
	return true;
}

static action_function *const actions[ACTION_END] = {
	[ACTION_PUBLISH_OWNERSHIP] = publish_ownership,
	[ACTION_SEAL_RX] = seal_rx,
	[ACTION_FREEZE_RX] = freeze_rx,
	[ACTION_CLAIM_SALVAGE] = claim_salvage,
	[ACTION_COUNT_READ] = count_read,
	[ACTION_COUNT_WRITTEN] = count_written,
	[ACTION_FIND_REPLAY] = find_replay,
	[ACTION_CLEAR_ERROR] = clear_error,
	[ACTION_FREEZE_TX] = freeze_tx,
	[ACTION_CLAIM_REPLAY] = claim_replay,
	[ACTION_REPLAY] = replay,
	[ACTION_DISCARD] = discard,
	[ACTION_CHECK_LANDING] = check_landing,
	[ACTION_FENCE] = fence,
	[ACTION_KEEP] = keep,
	[ACTION_REFILL] = refill,
	[ACTION_RESET] = reset,
	[ACTION_TELL] = tell,
	[ACTION_SHUT_DOWN] = shut_down,
	[ACTION_PREPARE_CLOSE] = prepare_close,
	[ACTION_DETACH] = detach,
};

void stream_report(struct stream *stream)
{
	uint64_t traffic = stream->link->written + stream->link->consumed;

	if (!report_wanted())
		return;
	report_bytes(settings.transports[stream->attachment.transport].path, traffic - stream->attachment.reported);
	stream->attachment.reported = traffic;
}

static void leave_link(struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	struct link *link = stream->link;

	struct link_view view = link_view(link);

	stream_report(stream);
	stream->bytes.link[TX] += epoch_sent_apart(epoch);
	stream->bytes.link[RX] += epoch_received_apart(epoch, &view);
	stream_notify(stream); /* while the futex in the link's memory is still there */
	shortcut_leave_link(stream);
	stream->link = NULL;
	status_table_leave(stream->row, settings.transports[stream->attachment.transport].path,
			   epoch_final_reason(epoch));
	transport_close(link);
}

static void end(struct stream *stream)
{
	enum reason reason = epoch_final_reason(&stream->epoch);
	bool next_transport = epoch_blames_transport(reason);

	if (stream->enrolled && !stream->unwatched)
		loop_unwatch(stream->anchor.fd);
	stream->unread.wanted = false;
	lease_end_probe(stream);
	governing_conclude(stream, reason);
	stream_leave_peer(stream);
	leave_link(stream);
	store_relaxed(&stream->route[RX], ROUTE_KERNEL);
	store_relaxed(&stream->route[TX], ROUTE_KERNEL);
	stream->phase = PHASE_COLD;
	stream_owner.disengage(stream);
	share_set_ownership(&stream->share, OWNERSHIP_NONE, 0);
	claim_catch_up(stream);
	if (next_transport) {
		stream->policy.failed_transports |= 1U << stream->attachment.transport;
		stream->policy.transport_reason = reason;
	}
	if (reason == REASON_IDLE || reason == REASON_UPGRADING || (CHECKED_BUILD && settings.test_churn))
		shortcut_renew(stream);
	if ((next_transport || reason == REASON_UPGRADING) && !stream->policy.pin && stream->enrolled) {
		stream->phase = PHASE_SEEKING;
		stream->kernel_calls &= ~CALLS_ENGAGED;
		stream_explain(stream, reason);
		stream_notify(stream);
	} else {
		if (clock_now() - stream->timers.began > LONG_STAY)
			stream->policy.failures = 0;
		stream_rest(stream, reason);
	}
	stream->epoch.urgency = URGENCY_NONE;
}

static uint64_t fingerprint(const struct stream *stream)
{
	const struct epoch *epoch = &stream->epoch;
	const uint8_t parts[] = { (uint8_t)epoch->theirs.flags,
				  epoch->tx,
				  epoch->rx,
				  epoch->fate,
				  epoch->urgency,
				  epoch->escape,
				  epoch->error != 0,
				  epoch->done.detached };
	uint64_t all = 0;

	for (size_t i = 0; i < ARRAY_LENGTH(parts); i++)
		all = all << 8 | parts[i];
	return all;
}

/* Shows the program's calls, and those that wait, where the epoch stands. */
static void show_state(struct stream *stream)
{
	struct link_view view = link_view(stream->link);
	enum route rx = epoch_route(&stream->epoch, &view, RX);

	if (rx == ROUTE_LINK && !stream_is_steady(stream, RX))
		anchor_acknowledge(stream->anchor.fd);
	store_relaxed(&stream->route[RX], rx);
	store_relaxed(&stream->route[TX], epoch_route(&stream->epoch, &view, TX));
	if (stream->attachment.fingerprint == fingerprint(stream))
		return;
	stream->attachment.fingerprint = fingerprint(stream);
	stream_notify(stream);
	if (stream->epoch.urgency)
		stream_post(stream);
}

void stream_step(struct stream *stream)
{
	check_held(&stream->lock);
	if (!stream_is_engaged(stream))
		return;
	/* A vfork child has other descriptors than the stream knows of. */
	if (guard.vforked && stream->enrolled) {
		stream_post(stream);
		return;
	}
	/* In this order, no byte is seen on the link before the notice that says where it belongs. */
	stream->link->ops->refresh_rx(stream->link);
	fetch_notice(stream);
	audit_reads(stream);

	unsigned due = apply(stream, &(struct epoch_event){ .kind = EVENT_LOOK }), passed_over = 0;

	while (due & ~passed_over) {
		enum epoch_action action = __builtin_ctz(due & ~passed_over);
		struct link_view view = link_view(stream->link);
		struct epoch_event result = { .kind = EVENT_LOOK };

		if (action == ACTION_END) {
			end(stream);
			return;
		}
		if (actions[action](stream, &view, &result))
			due = apply(stream, &result);
		else
			passed_over |= 1U << action;
	}
	show_state(stream);
}

void stream_step_with(struct stream *stream, struct epoch_event event)
{
	if (!stream_is_engaged(stream))
		return;
	stream->link->ops->refresh_rx(stream->link);
	fetch_notice(stream);
	stream_record(stream, event);
	stream_step(stream);
}

/* The service thread may be late with that news. On shared memory the link has all that the peer has said. */
static bool has_died_unnoticed(const struct stream *stream)
{
	return stream_is_engaged(stream) && stream->epoch.shared_offsets && stream->epoch.contact == CONTACT_GREETED &&
	       stream->attachment.peer && peer_has_hung_up(stream->attachment.peer);
}

void stream_stop_waiting(struct stream *stream, struct epoch_event event)
{
	if (!guard.vforked && has_died_unnoticed(stream))
		stream_peer_died(stream);
	stream_step(stream);
	if (!stream_is_engaged(stream))
		return;
	if (stream->epoch.done.consumed != stream->epoch.mine.consumed) {
		stream_tell(stream);
		stream_record(stream, (struct epoch_event){ .kind = EVENT_TOLD });
	}
	event.delivered = stream->attachment.peer && peer_will_hear(stream->attachment.peer);
	stream_step_with(stream, event);
	/* When all streams are given up, one keeper follows for those that stay open. */
	if (event.kind == EVENT_ABANDON && (stream->closed || !service_is_abandoning() || !loop_is_this_thread()))
		keeper_start();
}
