#include "rstream/stream/ready.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>

#include "rstream/base/guard.h"
#include "rstream/base/sys.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/local.h"
#include "rstream/stream/patrol.h"
#include "rstream/stream/pump.h"
#include "rstream/stream/spin.h"

enum { ENDED = POLLRDHUP | POLLHUP | POLLERR };

static const _Atomic uint64_t still;
static const uint64_t LONGEST_POLL = 8 * SECOND;

static bool has_room(const struct link *link)
{
	return link_is_roomy(link, link->written - link->acked);
}

static void refresh(struct stream *stream, unsigned events)
{
	struct link *link = stream->link;

	if (!link)
		return;
	link->ops->refresh_rx(link);
	if (events & WRITABLE && !has_room(link))
		link->ops->refresh_tx(link);
	if (!stream_is_steady(stream, RX) || !stream_is_steady(stream, TX) || link->state != LINK_UP ||
	    link->rx_sealed || link->tx_frozen)
		epoch_step(stream);
}

static unsigned careful_rx_events(struct stream *stream, unsigned anchor)
{
	const struct epoch *epoch = &stream->epoch;

	if (epoch_is_broken(epoch))
		return READABLE | WRITABLE | ENDED;
	if (epoch->rx == RX_DONE)
		return READABLE | ENDED; /* only a saved error keeps it from the kernel */

	struct read_plan plan = stream_plan(stream);
	unsigned ready = 0;

	if (epoch_knows_end(epoch))
		ready = epoch->error ? ENDED : anchor & ENDED;
	if (epoch_is_shut(epoch, RX))
		ready |= POLLRDHUP | (epoch->tx == TX_REPLAYED && epoch_is_shut(epoch, TX) ? POLLHUP : 0);
	if (ready || plan.source == READ_LINK || (plan.source == READ_ANCHOR && anchor & POLLIN && ready_bytes(stream)))
		ready |= READABLE;
	return ready;
}

static unsigned anchor_events(struct stream *stream)
{
	unsigned anchor = anchor_poll(stream->fd), ready = 0;

	if (stream->route[RX] == ROUTE_KERNEL)
		ready |= anchor & (READABLE | POLLPRI | ENDED);
	else if (stream->route[RX] == ROUTE_CAREFUL)
		ready |= careful_rx_events(stream, anchor);
	if (stream->route[TX] == ROUTE_KERNEL)
		ready |= anchor & WRITABLE;
	else if (stream->route[TX] == ROUTE_CAREFUL && (stream->epoch.error || epoch_is_shut(&stream->epoch, TX)))
		ready |= WRITABLE;
	return ready;
}

static void take_glance(const struct stream *stream, unsigned events, unsigned ready, struct glance *glance)
{
	const struct link *link = stream->link;
	bool has_words = link && link->head && link->state == LINK_UP;
	bool reading = has_words && !link->rx_sealed && events & READABLE;
	bool starving = has_words && !link->tx_frozen && events & WRITABLE && !(ready & WRITABLE);

	*glance = (struct glance){
		.head = reading ? link->head : &still,
		.head_seen = reading ? link->received : 0,
		.tail = starving ? link->tail : &still,
		.tail_seen = starving ? link->acked : 0,
		.sequence = &stream->sequence,
		.sequence_seen = load_relaxed(&stream->sequence),
	};
}

unsigned ready_events(struct stream *stream, unsigned events, struct glance *glance)
{
	unsigned ready = 0;

	refresh(stream, events);
	if (stream_is_steady(stream, RX) && link_unread(stream->link)) {
		link_prefetch_unread(stream->link);
		ready |= READABLE;
	}
	if (stream_is_steady(stream, TX) && has_room(stream->link))
		ready |= WRITABLE;
	if (unlikely(!stream_is_steady(stream, RX) || (events & WRITABLE && !stream_is_steady(stream, TX))))
		ready |= anchor_events(stream);
	/* A program that has been shown a reset must not find its next write taken. */
	if (unlikely(ready & POLLHUP) && stream_is_steady(stream, TX))
		stream_hand_back(stream, REASON_CLOSED, URGENCY_GENTLE);
	if (unlikely(events & WRITABLE && !(ready & WRITABLE)) && stream->route[TX] != ROUTE_KERNEL)
		patrol_starved(stream);
	take_glance(stream, events, ready, glance);
	return ready & (events | POLLERR | POLLHUP);
}

uint64_t ready_bytes(struct stream *stream)
{
	if (stream_is_steady(stream, RX))
		return link_unread(stream->link);
	if (stream->route[RX] == ROUTE_KERNEL || stream->epoch.rx == RX_DONE)
		return anchor_unread(stream->fd);

	struct read_plan plan = stream_plan(stream);
	uint64_t queued = anchor_unread(stream->fd), unread = link_unread(stream->link);

	if (plan.source == READ_NOTHING)
		return 0;
	if (plan.source == READ_ANCHOR && queued < plan.limit)
		return queued;
	if (stream->epoch.rx == RX_SALVAGING)
		return queued + unread;
	return plan.source == READ_ANCHOR ? plan.limit + unread : unread;
}

static void set_bell(struct link *link, unsigned events, uint32_t bell)
{
	if (events & READABLE)
		link->ops->arm(link, RX, bell);
	if (events & WRITABLE && !has_room(link))
		link->ops->arm(link, TX, bell);
}

void ready_arm(struct stream *stream, unsigned events, struct waiter *waiter)
{
	if (!stream->link || !stream->link->ops->arm || !stream->attachment.channel || stream->epoch.urgency)
		return;

	int bell = waiter_bell(waiter, stream->attachment.channel);

	if (bell < 0)
		stream_hand_back(stream, REASON_DESCRIPTORS, URGENCY_GENTLE);
	else
		set_bell(stream->link, events, UINT32_C(1) << bell);
}

struct cancellation {
	void (*undo)(void *);
	void *argument;
	enum pump_duty duty;
};

static void on_cancel(void *pointer)
{
	struct cancellation *cancellation = pointer;

	pump_after_sleep(cancellation->duty);
	cancellation->undo(cancellation->argument);
	guard_leave();
}

static long sleep_in(const long call[7], uint64_t deadline, struct cancellation cancellation)
{
	volatile long result = -EINTR;
	int type;

	guard.timeout = clock_timespec(least(deadline == NEVER ? NEVER : clock_left(deadline), 1000000 * SECOND));
	atomic_signal_fence(memory_order_seq_cst);
	pthread_cleanup_push(on_cancel, &cancellation);
	/* Cancellation can strike only here, where nothing is half done. */
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type); // NOLINT(concurrency-thread-canceltype-asynchronous)
	if (!guard.interrupted)
		result = sys_call(call[0], call[1], call[2], call[3], call[4], call[5], call[6]);
	pthread_setcanceltype(type, NULL);
	pthread_cleanup_pop(0);
	pump_after_sleep(cancellation.duty);
	return result;
}

long ready_sleep(const long call[7], uint64_t deadline, void (*undo)(void *), void *argument)
{
	return sleep_in(call, deadline, (struct cancellation){ undo, argument, pump_before_sleep() });
}

long ready_poll(struct pollfd *entries, size_t count, const sigset_t *mask, uint64_t deadline, void (*undo)(void *),
		void *argument)
{
	enum pump_duty duty = pump_claim_watch(&entries[count]) ? PUMP_WATCHER : pump_before_sleep();
	long call[7] = { SYS_ppoll,  (long)entries, count + (duty == PUMP_WATCHER), (long)&guard.timeout,
			 (long)mask, _NSIG / 8 };
	long result = sleep_in(call, deadline, (struct cancellation){ undo, argument, duty });

	return result < 0 ? result : 0;
}

static void stop_sleeping(void *pointer)
{
	struct stream *stream = pointer;

	lock(&stream->lock);
	stream->sleepers--;
	stream_let_go(stream);
	stream_unlock(stream);
}

/* Never the value that a vanished mapping, or another one in its place, would show. */
static uint32_t new_ticket(void)
{
	static _Atomic uint32_t last;

	if (!last)
		last = local_random();
	return (last += 2) | 1;
}

static void stop_watching(void *pointer)
{
	struct stream *stream = pointer;

	lock(&stream->lock);
	stream->watchers--;
	stream_let_go(stream);
	stream_unlock(stream);
}

/* Sleeps as the fabric's watcher, if this thread may be that. False when it has to sleep on the futex. */
static bool watch_fabric(struct stream *stream, const struct glance *glance, uint64_t deadline)
{
	struct pollfd entries[2];
	long call[7] = { SYS_ppoll, (long)entries, ARRAY_LENGTH(entries), (long)&guard.timeout };

	/* ppoll does not tell whether an unknown handler wanted a restart. */
	if (!link_needs_progress(stream->link) || !guard_sees_handlers || !pump_claim_watch(&entries[0]))
		return false;
	if (glance_changed(glance)) {
		pump_after_sleep(PUMP_WATCHER);
		return true;
	}

	enum pump_duty duty = pump_lend_bell(&entries[1]);

	stream->watchers++;
	unlock(&stream->lock);
	sleep_in(call, deadline, (struct cancellation){ stop_watching, stream, duty });
	lock(&stream->lock);
	stream->watchers--;
	unlock(&stream->lock);
	pump_run();
	lock(&stream->lock);
	return true;
}

long ready_sleep_once(struct stream *stream, unsigned events, const struct glance *glance, uint64_t deadline)
{
	/* An untimed wait has the kernel's own restart rules, but only a timeout can be zeroed by a late signal. */
	long timeout = deadline != NEVER || guard_has_handlers() ? (long)&guard.timeout : 0, result = 0;
	long call[7] = { SYS_futex, (long)&stream->sequence, FUTEX_WAIT_PRIVATE, glance->sequence_seen, timeout };

	if (stream->link && stream->link->futex) {
		_Atomic uint32_t *ticket = stream->link->futex;
		uint32_t value = *ticket;

		if (!value)
			*ticket = value = new_ticket();
		set_bell(stream->link, events, LINK_FUTEX);
		call[1] = (long)ticket;
		call[2] = FUTEX_WAIT;
		call[3] = value;
	}
	if (watch_fabric(stream, glance, deadline) || glance_changed(glance))
		return 0;
	stream->sleepers++;
	unlock(&stream->lock);
	result = ready_sleep(call, deadline, stop_sleeping, stream);
	lock(&stream->lock);
	stream->sleepers--;
	return result == -EINTR && !guard_has_handlers() ? -EINTR : 0;
}

static bool spin_on(struct stream *stream, const struct glance *glance, uint64_t deadline)
{
	struct spin spin;
	bool changed = false, on_fabric = link_needs_progress(stream->link);

	if (!spin_begin(&spin) && !on_fabric)
		return false;
	unlock(&stream->lock);
	do {
		if (on_fabric)
			pump_run();
		changed = glance_changed(glance);
	} while (!changed && spin.allowed && spin_again(&spin, on_fabric ? 8 : 1, deadline));
	lock(&stream->lock);
	return changed;
}

static void stop_waiting_in_kernel(void *pointer)
{
	struct stream *stream = pointer;

	lock(&stream->lock);
	stream_let_go(stream);
	stream_unlock(stream);
}

/* For the rest of a call that began on a link. */
static long sleep_on_anchor(struct stream *stream, enum direction direction, uint64_t deadline)
{
	struct pollfd entry = { .fd = stream->fd, .events = direction == RX ? POLLIN : POLLOUT };
	long call[7] = { SYS_ppoll, (long)&entry, 1, (long)&guard.timeout };
	uint64_t ticket;

	stream_enter_kernel(stream, direction, true, &ticket);
	unlock(&stream->lock);
	/* ppoll knows the anchor by a number, which another thread may close or reuse. */
	ready_sleep(call, least(deadline, clock_now() + LONGEST_POLL), stop_waiting_in_kernel, stream);
	stream_leave_kernel(stream, direction, ticket, -1);
	lock(&stream->lock);
	return 0;
}

/* A long write goes on before the window is roomy enough to be worth a wake-up. */
static bool has_room_for_more(struct stream *stream)
{
	if (!stream_is_steady(stream, TX))
		return false;
	stream->link->ops->refresh_tx(stream->link);
	return link_room(stream->link) >= stream->link->window / 4;
}

static long wait_on_link(struct stream *stream, unsigned events, uint64_t deadline)
{
	struct glance glance;
	bool spun = false;

	while (stream_is_engaged(stream) && !ready_events(stream, events, &glance)) {
		if (guard.interrupted || (deadline != NEVER && !clock_left(deadline)) ||
		    stream->route[events & READABLE ? RX : TX] == ROUTE_KERNEL)
			return 0;
		if (!spun && spin_on(stream, &glance, deadline)) {
			spin_won();
			if (events & READABLE || has_room_for_more(stream))
				return 0;
			continue;
		}
		if (!spun) {
			spun = true;
			continue;
		}
		if (ready_sleep_once(stream, events, &glance, deadline) == -EINTR)
			return -EINTR;
	}
	return 0;
}

int ready_await(struct stream *stream, enum direction direction, uint64_t deadline)
{
	if (guard.interrupted)
		return guard.interrupted == INTERRUPT_RESTART && deadline == NEVER ? -ERESTART : -EINTR;
	if (deadline != NEVER && !clock_left(deadline))
		return -EAGAIN;

	if (stream->route[direction] == ROUTE_KERNEL)
		return sleep_on_anchor(stream, direction, deadline);
	return wait_on_link(stream, direction == RX ? READABLE : WRITABLE, deadline);
}
