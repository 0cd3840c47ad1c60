#include "rstream/stream/service_list.h"

#include <linux/futex.h>

#include "rstream/base/hidden.h"
#include "rstream/base/off_switch.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/holders/keeper.h"
#include "rstream/peer/foreign.h"
#include "rstream/stream/pooled.h"
#include "rstream/stream/ready.h"
#include "rstream/stream/status_table.h"
#include "rstream/stream/step.h"
#include "rstream/stream/timers.h"
#include "rstream/stream/usage.h"
#include "rstream/wait/service.h"

static const uint64_t SETTLE_PATIENCE = 250 * MILLISECOND;
/*
 * How long a stream goes deferred: the longest that a missed wake-up can last. One that is steady misses few. Each of a
 * server's many workers pays for its own sweeps.
 */
static const uint64_t SWEEP_EVERY = 8 * MILLISECOND, STEADY_DEFERRAL = 32 * MILLISECOND;

static const uint64_t UNREAD_LOOK_EVERY = 100 * MILLISECOND;

static void on_unread_timer(struct timer *timer), on_sweep_timer(struct timer *timer);
static void start_looking_for_unread(struct job *job), start_sweeping(struct job *job), settle_closed(struct job *job);

static struct service_list {
	struct stream *first;
	struct stream *_Atomic queue;
	_Atomic bool sweeping, queued_lately, looking_for_unread;
	int relatives_fd;
	uint64_t on_until; /* the switch needs no further look before */
	_Atomic uint32_t settled; /* a futex */
	struct timer unread_timer, sweep_timer;
	struct job unread_job, sweep_job, settling;
} list;

/* It clears the flag and then looks at the streams; a thread that wants a look does the reverse. */
static void on_unread_timer(struct timer *timer)
{
	uint64_t now = clock_now();
	bool again = false;

	list.looking_for_unread = false;
	for (struct stream *stream = list.first; stream; stream = stream->next)
		again |= unread_look(stream, now);
	if (again) {
		list.looking_for_unread = true;
		loop_schedule(timer, now + UNREAD_LOOK_EVERY);
	}
}

static void start_looking_for_unread(struct job *job)
{
	(void)job;
	if (!list.unread_timer.slot)
		loop_schedule(&list.unread_timer, clock_now() + UNREAD_LOOK_EVERY);
}

static void look_for_unread(void)
{
	if (!list.looking_for_unread && !atomic_exchange(&list.looking_for_unread, true))
		loop_post(&list.unread_job);
}

static void add_to_list(struct stream *stream)
{
	if (stream->unread.wanted)
		look_for_unread();
	stream->next = list.first;
	stream->back = &list.first;
	if (stream->next)
		stream->next->back = &stream->next;
	list.first = stream;
}

static void withdraw(struct stream *stream)
{
	*stream->back = stream->next;
	if (stream->next)
		stream->next->back = stream->back;
	stream->back = NULL;
	stream->serviced = false;
	if (stream_is_engaged(stream))
		loop_unwatch(stream->anchor.fd);
	service_drop();
}

static bool needs_service(const struct stream *stream)
{
	return stream->phase == PHASE_SEEKING || stream->lease.step != LEASE_RESTING || stream->lease.must_clear ||
	       (stream_is_engaged(stream) &&
		(stream->attachment.peer || !service_is_stopping() || !epoch_is_settled(&stream->session.epoch)));
}

static void stop_stream(struct stream *stream)
{
	lease_drop(stream);
	stream_hand_back(stream, service_stop_reason(), URGENCY_QUIET);
	if (service_is_abandoning() && needs_service(stream))
		stream_stop_waiting(stream, EVENT(ABANDON, .reason = service_stop_reason()));
}

/* An operator's call has it looked at at once. The look by the clock is for a call that cannot reach us. */
static bool is_switched_off(uint64_t now)
{
	if (now < list.on_until)
		return false;
	if (off_switch_is_off())
		return true;
	list.on_until = now + SECOND;
	return false;
}

static void begin_watching(struct stream *stream)
{
	stream->deferred = false;
	if (!stream_is_engaged(stream))
		return;
	pooled_note_watched(stream);
	if (loop_watch(stream->anchor.fd, ANCHOR_EVENTS, &stream->source))
		stream_hand_back(stream, REASON_DESCRIPTORS, URGENCY_FORCED);
}

static void serve(struct stream *stream)
{
	lock(&stream->lock);
	uint64_t now = clock_now(), due = NEVER;

	if (!stream->serviced) {
		unlock(&stream->lock);
		return;
	}
	if (!stream->back)
		add_to_list(stream);
	if (stream->deferred)
		begin_watching(stream);
	if (service_is_stopping())
		stop_stream(stream);
	if (is_switched_off(now))
		stream_hand_back(stream, REASON_SWITCHED_OFF, URGENCY_GENTLE);
	if (stream_is_engaged(stream) && space_is_exceeded())
		stream_hand_back(stream, REASON_MEMORY, URGENCY_GENTLE);

	uint64_t lease_due = lease_serve(stream, now);

	if (stream_is_engaged(stream))
		due = timers_serve(stream, now);
	stream->timers.calm_until = least(stream->timers.calm_until, lease_due);
	due = least(least(due, lease_due), stream_upgrader.serve(stream, now));
	/* A posted job still points here, and will come by again. */
	if (!needs_service(stream) && !stream->job.posted && !stream->queued) {
		withdraw(stream);
		due = NEVER;
	}
	loop_schedule(&stream->timer, due);
	stream_unlock(stream);
}

static void on_stream_job(struct job *job)
{
	serve(container_of(job, struct stream, job));
	if (service_is_abandoning())
		keeper_start();
}

static void on_stream_timer(struct timer *timer)
{
	struct stream *stream = container_of(timer, struct stream, timer);

	lock(&stream->lock);
	uint64_t due = timers_skip_idle(stream, clock_now());

	unlock(&stream->lock);
	if (due)
		loop_schedule(timer, due);
	else
		serve(stream);
}

static void on_anchor(struct source *source, uint32_t events)
{
	struct stream *stream = container_of(source, struct stream, source);

	lock(&stream->lock);
	if (stream_is_engaged(stream))
		timers_anchor(stream, events);
	stream_unlock(stream);
}

static void on_link_change(struct link_owner *owner)
{
	struct stream *stream = container_of(owner, struct stream, link_owner);

	if (link_needs_progress(stream->session.link)) {
		stream->session.link->ops->refresh_rx(stream->session.link);
		if (stream->session.link->state != LINK_UP || stream->session.link->tx_frozen ||
		    stream->route[RX] != ROUTE_LINK || stream->route[TX] != ROUTE_LINK)
			stream_step(stream);
		if (stream->session.link && link_unread(stream->session.link))
			usage_note_unread(stream);
		ready_note_news(stream);
		stream_wake(stream);
	}
	stream_unlock(stream);
}

static void hold_service(struct stream *stream)
{
	/* Only once: the service thread reads these with no lock, also for an earlier socket in this place. */
	if (!stream->source.ready) {
		stream->job.run = on_stream_job;
		stream->timer.fire = on_stream_timer;
		stream->source.ready = on_anchor;
		stream->link_owner.lock = &stream->lock;
		stream->link_owner.changed = on_link_change;
	}
	if (!stream->serviced) {
		stream->serviced = true;
		service_hold();
	}
}

void service_list_add(struct stream *stream)
{
	hold_service(stream);
	stream_post(stream);
}

static void enqueue(struct stream *stream)
{
	stream->next_queued = load_relaxed(&list.queue);
	while (!atomic_compare_exchange_weak(&list.queue, &stream->next_queued, stream))
		continue;
}

static bool may_stay_deferred(const struct stream *stream)
{
	bool steady = stream_is_steady(stream, RX) && stream_is_steady(stream, TX);

	return stream->deferred && stream_is_engaged(stream) &&
	       clock_now() - stream->timers.began < (steady ? STEADY_DEFERRAL : SWEEP_EVERY / 2);
}

static void sweep(bool all)
{
	for (struct stream *stream = atomic_exchange(&list.queue, NULL), *next; stream; stream = next) {
		lock(&stream->lock);
		bool stays = stream->queued = !all && may_stay_deferred(stream);

		next = stream->next_queued;
		if (stays)
			enqueue(stream);
		unlock(&stream->lock);
		if (!stays)
			serve(stream);
	}
}

/* It clears `sweeping` and then loads the queue; a thread that adds to the queue does the reverse. */
static void on_sweep_timer(struct timer *timer)
{
	sweep(false);
	if (!atomic_exchange(&list.queued_lately, false) && !list.queue) {
		list.sweeping = false;
		if (!list.queue || atomic_exchange(&list.sweeping, true))
			return;
	}
	loop_schedule(timer, clock_now() + SWEEP_EVERY);
}

static void start_sweeping(struct job *job)
{
	(void)job;
	loop_schedule(&list.sweep_timer, clock_now() + SWEEP_EVERY);
}

void service_list_add_deferred(struct stream *stream)
{
	hold_service(stream);
	stream->queued = true;
	enqueue(stream);
	store_relaxed(&list.queued_lately, true);
	if (!list.sweeping && !atomic_exchange(&list.sweeping, true))
		loop_post(&list.sweep_job);
}

static void serve_all(void)
{
	sweep(true);
	for (struct stream *stream = list.first, *next; stream; stream = next) {
		next = stream->next;
		serve(stream);
	}
	if (service_is_abandoning())
		keeper_start();
}

static void measure_link(struct stream *stream)
{
	stream_step(stream);
	if (!stream_is_engaged(stream) || stream->row == &status_table_nowhere)
		return;

	struct link *link = stream->session.link;

	if (stream_is_steady(stream, TX))
		link->ops->refresh_tx(link);
	stream->row->queued = link->written - link->acked + link_unread(link);
	stream->row->memory = link->tx_size + link->rx_size;
}

static void answer_operator(void)
{
	list.on_until = 0;

	bool off = is_switched_off(clock_now());

	for (struct stream *stream = list.first; stream; stream = stream->next) {
		lock(&stream->lock);
		if (off)
			stream_post(stream);
		else
			measure_link(stream);
		unlock(&stream->lock);
	}
}

/* A relative has begun to use a socket that it shares with us, or an operator calls. Anybody can send either. */
static void on_relative(struct source *source, uint32_t events)
{
	bool called = false;
	char byte = 0;

	(void)source, (void)events;
	for (int i = 0; i < 64 && sys(read, list.relatives_fd, &byte, 1) >= 0; i++)
		called |= byte == OPERATOR_CALL;
	sweep(true);
	if (called)
		answer_operator();
	for (struct stream *stream = list.first; stream; stream = stream->next) {
		lock(&stream->lock);
		if (share_is_contested(&stream->share))
			stream_post(stream);
		unlock(&stream->lock);
	}
}

static void settle_closed(struct job *job)
{
	(void)job;
	sweep(true);
	for (struct stream *stream = list.first; stream; stream = stream->next) {
		lock(&stream->lock);
		if (stream->closed && stream_is_engaged(stream))
			stream_stop_waiting(stream, EVENT(EXIT, .heirs = true));
		unlock(&stream->lock);
	}
	list.settled = true;
	sys(futex, &list.settled, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

void service_list_settle_closed(void)
{
	struct timespec patience = clock_timespec(SETTLE_PATIENCE);

	list.settled = false;
	if (service_post(&list.settling))
		sys(futex, &list.settled, FUTEX_WAIT_PRIVATE, false, &patience);
	keeper_start();
}

static bool on_open(void)
{
	static struct source source = { on_relative };

	status_table_keep(true);
	list.on_until = 0;
	list.relatives_fd = share_listen();
	foreign_refuse_descriptors(list.relatives_fd);
	return !loop_watch(list.relatives_fd, EPOLLIN, &source);
}

static void on_close(void)
{
	keeper_start();
	keeper_dismiss();
	hidden_close(&list.relatives_fd);
	status_table_keep(false);
	list.sweeping = list.looking_for_unread = false;
	usage_forget();
}

static void reset_list(void)
{
	list = (struct service_list){ .relatives_fd = -1,
				      .unread_timer.fire = on_unread_timer,
				      .sweep_timer.fire = on_sweep_timer,
				      .unread_job.run = start_looking_for_unread,
				      .sweep_job.run = start_sweeping,
				      .settling.run = settle_closed };
}

void service_list_forget(void)
{
	reset_list();
	keeper_forget();
	usage_forget();
	status_table_forget();
	service_forget();
}

void service_list_start(const struct stream_owner *owner)
{
	static struct service_client client = { .open = on_open, .stop = serve_all, .close = on_close };

	client.wanted = owner->service_wanted;
	client.ended = owner->service_ended;
	reset_list();
	stream_owner = *owner;
	session_owner = &stream_as_session_owner;
	unread_wake = look_for_unread;
	service_client = &client;
}
