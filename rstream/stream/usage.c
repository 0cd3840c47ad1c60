#include "rstream/stream/usage.h"

#include "rstream/stream/governing.h"

static const uint64_t RECENT = 100 * MILLISECOND;

static void start_ticking(struct job *job);
static void tick(struct timer *timer);

_Atomic uint64_t recent_time;
void (*unread_wake)(void);

static struct {
	_Atomic bool used;
	struct job job;
	struct timer timer;
} ticker = { .job.run = start_ticking, .timer.fire = tick };

static uint64_t even_now(void)
{
	return clock_now() & ~UINT64_C(1);
}

static void start_ticking(struct job *unused)
{
	(void)unused;
	loop_schedule(&ticker.timer, clock_now() + RECENT);
}

static void tick(struct timer *timer)
{
	if (!atomic_exchange(&ticker.used, false)) {
		recent_time = 0;
		return;
	}
	recent_time = even_now();
	loop_schedule(timer, recent_time + RECENT);
}

void usage_note_unread(struct stream *stream)
{
	struct unread_watch *watch = &stream->unread;

	if (load_relaxed(&watch->wanted))
		return;
	watch->progress = stream->session.link->tail ?: &stream->row->fast_received;
	watch->wanted = true;
	if (stream->serviced)
		unread_wake();
}

void usage_note_use(struct stream *stream, enum direction direction)
{
	uint64_t now = recent_time;

	if (!now) {
		now = even_now();
		if (stream->serviced) {
			recent_time = now;
			loop_post(&ticker.job);
		}
	}
	if (!load_relaxed(&ticker.used))
		ticker.used = true;
	stream->used_at[direction] = now;
	stream_report(stream);
	governing_review(stream);
	if (direction == TX && stream->session.link && link_has_exact_credit(stream->session.link))
		usage_note_unread(stream);
	if (direction == TX && stream->timers.dormant) {
		stream->timers.dormant = false;
		stream_post(stream);
	}
}

void usage_forget(void)
{
	recent_time = 0;
	ticker = (typeof(ticker)){ .job.run = start_ticking, .timer.fire = tick };
}
