#include "rstream/stream/ready.h"

#include <errno.h>
#include <linux/futex.h>

#include "rstream/base/anchor.h"
#include "rstream/base/guard.h"
#include "rstream/base/random.h"
#include "rstream/stream/step.h"
#include "rstream/stream/timers.h"
#include "rstream/wait/batch.h"
#include "rstream/wait/progress.h"
#include "rstream/wait/spin.h"

static const _Atomic uint64_t still;
static const uint64_t LONGEST_POLL = 8 * SECOND;

static void refresh(struct stream *stream, unsigned events)
{
	struct link *link = stream->session.link;

	if (!link)
		return;
	link->ops->refresh_rx(link);
	if (events & WRITABLE && !link_is_writable(link))
		link->ops->refresh_tx(link);
	if (!stream_is_steady(stream, RX) || !stream_is_steady(stream, TX) || link->state != LINK_UP ||
	    link->rx_sealed || link->tx_frozen)
		stream_step(stream);
}

/* An end that one way of waiting has shown must not be missing from another until the service thread has run. */
static void share_ending(struct stream *stream, unsigned anchor)
{
	if (!stream_is_engaged(stream) || stream_is_steady(stream, RX) ||
	    !(anchor & ENDED & ~stream->attachment.endings))
		return;
	stream->attachment.endings |= anchor & ENDED;
	stream_notify(stream);
}

static unsigned anchor_events(struct stream *stream)
{
	unsigned anchor = anchor_poll(stream->anchor.fd);

	share_ending(stream, anchor);
	return session_events(&stream->session, stream->route[RX], stream->route[TX], anchor);
}

static void take_snapshot(const struct stream *stream, unsigned events, unsigned ready, struct snapshot *snapshot)
{
	const struct link *link = stream->session.link;
	bool has_words = link && link->head && link->state == LINK_UP;
	bool reading = has_words && !link->rx_sealed && events & READABLE;
	bool starving = has_words && !link->tx_frozen && events & WRITABLE && !(ready & WRITABLE);

	*snapshot = (struct snapshot){
		.head = reading ? link->head : &still,
		.head_seen = reading ? link->received : 0,
		.tail = starving ? link->tail : &still,
		.tail_seen = starving ? link->acked : 0,
		.sequence = &stream->sequence,
		.sequence_seen = load_relaxed(&stream->sequence),
	};
	/* No message comes with the notices of a deferred stream. */
	if (unlikely(stream->deferred) && has_words && !starving && stream->route[RX] != ROUTE_LINK) {
		snapshot->tail = stream->attachment.their_flags;
		snapshot->tail_seen = stream->session.epoch.theirs.flags;
	}
}

/* Whether only the anchor can say when what is missing has come. */
static bool depends_on_anchor(const struct stream *stream, unsigned missing)
{
	if (missing & POLLOUT && !stream_is_steady(stream, TX))
		return true;
	return missing & POLLIN && !stream_is_steady(stream, RX) && stream->session.epoch.rx != RX_READY;
}

static bool is_holding(const struct stream *stream)
{
	return stream->route[TX] == ROUTE_CAREFUL && stream->session.epoch.tx == TX_HOLDING;
}

unsigned ready_events(struct stream *stream, unsigned events, struct snapshot *snapshot)
{
	unsigned ready = 0;

	check_held(&stream->lock);
	refresh(stream, events);
	if (stream_is_steady(stream, RX) && link_unread(stream->session.link)) {
		link_prefetch_unread(stream->session.link);
		ready |= READABLE;
	}
	if (stream_is_steady(stream, TX) && link_is_writable(stream->session.link))
		ready |= WRITABLE;
	if (unlikely(!stream_is_steady(stream, RX) || (events & WRITABLE && !stream_is_steady(stream, TX))))
		ready |= anchor_events(stream);
	/* A program that has been shown a reset must not find its next write taken, or held. */
	if (unlikely(ready & POLLHUP) && (stream_is_steady(stream, TX) || is_holding(stream)))
		stream_hand_back(stream, REASON_CLOSED, URGENCY_GENTLE);
	if (unlikely(events & WRITABLE && !(ready & WRITABLE)) && stream->route[TX] != ROUTE_KERNEL)
		timers_starved(stream);
	if (unlikely(stream->deferred) && stream->session.link && depends_on_anchor(stream, events & ~ready))
		stream_post(stream);
	take_snapshot(stream, events, ready, snapshot);
	return ready & (events | POLLERR | POLLHUP);
}

static void set_doorbell(struct link *link, unsigned events, uint32_t doorbell)
{
	if (events & READABLE)
		link->ops->arm(link, RX, doorbell);
	if (events & WRITABLE && !link_is_writable(link))
		link->ops->arm(link, TX, doorbell);
}

void ready_arm(struct stream *stream, unsigned events, struct waiter *waiter)
{
	if (!stream->session.link || !stream->session.link->ops->arm || !stream->attachment.peer ||
	    stream->session.epoch.urgency)
		return;

	int doorbell = waiter_doorbell(waiter, stream->attachment.peer);

	if (doorbell < 0)
		stream_hand_back(stream, REASON_DESCRIPTORS, URGENCY_GENTLE);
	else
		set_doorbell(stream->session.link, events, UINT32_C(1) << doorbell);
}

static void note_running(struct stream *stream)
{
	if (stream->waiting.due)
		batch_thread_ran();
	stream->waiting.due = false;
}

/* A thread that is cancelled in poll comes here too, uncounted; the count is only a hint. */
static void stop_blocking(struct stream *stream)
{
	stream->waiting.blocked -= stream->waiting.blocked > 0;
	note_running(stream);
}

static void cancel_sleep(struct stream *stream, unsigned *count)
{
	lock(&stream->lock);
	--*count;
	stop_blocking(stream);
	stream_let_go(stream);
	stream_unlock(stream);
}

static void stop_sleeping(void *stream)
{
	cancel_sleep(stream, &((struct stream *)stream)->waiting.sleepers);
}

/* Never the value that a vanished mapping, or another one in its place, would show. */
static uint32_t new_ticket(void)
{
	static _Atomic uint32_t last;

	if (!last)
		last = random_number();
	return (last += 2) | 1;
}

static void stop_watching(void *stream)
{
	cancel_sleep(stream, &((struct stream *)stream)->waiting.watchers);
}

/* Sleeps as the fabric's watcher, if this thread may be that. False when it has to sleep on the futex. */
static bool watch_fabric(struct stream *stream, const struct snapshot *snapshot, uint64_t deadline)
{
	struct pollfd entries[2];
	long call[7] = { SYS_ppoll, (long)entries, ARRAY_LENGTH(entries), (long)&guard.timeout };

	/* ppoll does not tell whether an unknown handler wanted a restart. */
	if (!link_needs_progress(stream->session.link) || !guard_sees_handlers || snapshot_changed(snapshot) ||
	    !progress_claim_watch(&entries[0]))
		return false;

	enum progress_duty duty = progress_lend_doorbell(&entries[1]);

	stream->waiting.watchers++;
	unlock(&stream->lock);
	sleep_on_duty(call, deadline, duty, stop_watching, stream);
	lock(&stream->lock);
	stream->waiting.watchers--;
	return true;
}

long ready_sleep_once(struct stream *stream, unsigned events, const struct snapshot *snapshot, uint64_t deadline)
{
	/* An untimed wait has the kernel's own restart rules, but only a timeout can be zeroed by a late signal. */
	long timeout = deadline != NEVER || guard_has_handlers() ? (long)&guard.timeout : 0, result = 0;
	long call[7] = { SYS_futex, (long)&stream->sequence, FUTEX_WAIT_PRIVATE, snapshot->sequence_seen, timeout };

	if (stream->session.link && stream->session.link->futex) {
		_Atomic uint32_t *ticket = stream->session.link->futex;
		uint32_t value = *ticket;

		if (!value)
			*ticket = value = new_ticket();
		set_doorbell(stream->session.link, events, LINK_FUTEX);
		call[1] = (long)ticket;
		call[2] = FUTEX_WAIT;
		call[3] = value;
	}
	if (watch_fabric(stream, snapshot, deadline) || snapshot_changed(snapshot))
		return 0;
	stream->waiting.sleepers++;
	unlock(&stream->lock);
	result = sleep_in_call(call, deadline, stop_sleeping, stream);
	lock(&stream->lock);
	stream->waiting.sleepers--;
	return result == -EINTR && !guard_has_handlers() ? -EINTR : 0;
}

static bool spin_on_memory(struct spin *spin, const struct snapshot *snapshot, uint64_t deadline)
{
	while (!snapshot_changed(snapshot))
		if (!spin_again(spin, 1, deadline))
			return false;
	return true;
}

/* Threads that have their bytes go first. The last of them looks at the fabric, once for all. */
static bool spin_on_fabric(struct spin *spin, const struct snapshot *snapshot, uint64_t deadline)
{
	for (bool going = true; going && !snapshot_changed(snapshot);) {
		if (!batch_has_threads_due())
			progress_run();
		if (!spin->allowed || snapshot_changed(snapshot))
			break;
		if (!batch_has_threads_due()) {
			going = spin_again(spin, 8, deadline);
			continue;
		}
		going = spin_give_way(spin, deadline);
		/* They may have gone on to something else than a wait, and left our frames behind. */
		batch_before_wait();
	}
	return snapshot_changed(snapshot);
}

static bool spin_on(struct stream *stream, const struct snapshot *snapshot, uint64_t deadline)
{
	struct spin spin;
	bool on_fabric = link_needs_progress(stream->session.link);

	/* A thread that may not spin still looks at the fabric once, unless another is about to. */
	if (!spin_begin(&spin) && (!on_fabric || progress_is_watched() || batch_has_threads_due()))
		return false;
	unlock(&stream->lock);

	bool changed =
		on_fabric ? spin_on_fabric(&spin, snapshot, deadline) : spin_on_memory(&spin, snapshot, deadline);

	lock(&stream->lock);
	return changed;
}

/* For the rest of a call that began on a link. */
static long sleep_on_anchor(struct stream *stream, enum direction direction, uint64_t deadline)
{
	struct pollfd entry = { .fd = stream->anchor.fd, .events = direction == RX ? POLLIN : POLLOUT };
	long call[7] = { SYS_ppoll, (long)&entry, 1, (long)&guard.timeout };
	uint64_t ticket;

	stream_enter_kernel(stream, direction, true, &ticket);
	unlock(&stream->lock);
	/* ppoll knows the anchor by a number, which another thread may close or reuse. */
	sleep_in_call(call, least(deadline, clock_now() + LONGEST_POLL), stream_cancel_hold, stream);
	stream_leave_kernel(stream, direction, ticket, -1);
	lock(&stream->lock);
	if (entry.revents & POLLERR)
		stream_poll_anchor(stream);
	return 0;
}

/* A long write goes on before the window is roomy enough to be worth a wake-up. */
static bool has_room_for_more(struct stream *stream)
{
	if (!stream_is_steady(stream, TX))
		return false;
	stream->session.link->ops->refresh_tx(stream->session.link);
	return link_room(stream->session.link) >= stream->session.link->window / 4;
}

static long wait_on_link(struct stream *stream, unsigned events, uint64_t deadline)
{
	struct snapshot snapshot;
	bool spun = false;

	while (stream_is_engaged(stream) && !ready_events(stream, events, &snapshot)) {
		if (guard.interrupted || (deadline != NEVER && !clock_left(deadline)) ||
		    stream->route[events & READABLE ? RX : TX] == ROUTE_KERNEL)
			return 0;
		/* The news was not what it waits for. */
		if (stream->waiting.due) {
			note_running(stream);
			batch_before_wait();
		}
		if (!spun && spin_on(stream, &snapshot, deadline)) {
			spin_won();
			if (events & READABLE || has_room_for_more(stream))
				return 0;
			continue;
		}
		if (!spun) {
			spun = true;
			continue;
		}
		if (ready_sleep_once(stream, events, &snapshot, deadline) == -EINTR)
			return -EINTR;
	}
	return 0;
}

int ready_await(struct stream *stream, enum direction direction, uint64_t deadline)
{
	check_held(&stream->lock);
	if (guard.interrupted)
		return guard.interrupted == INTERRUPT_RESTART && deadline == NEVER ? -ERESTART : -EINTR;
	if (deadline != NEVER && !clock_left(deadline))
		return -EAGAIN;

	if (stream->route[direction] == ROUTE_KERNEL)
		return sleep_on_anchor(stream, direction, deadline);
	batch_before_wait();
	stream->waiting.blocked++;

	int result = wait_on_link(stream, direction == RX ? READABLE : WRITABLE, deadline);

	stop_blocking(stream);
	return result;
}

void ready_note_news(struct stream *stream)
{
	if (!stream->waiting.blocked || stream->waiting.due)
		return;
	stream->waiting.due = true;
	batch_thread_due();
}
