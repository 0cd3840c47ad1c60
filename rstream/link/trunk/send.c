/* Putting frames on a trunk. A write only appends; the thread that sends takes everybody's frames along. */
#include "rstream/link/trunk/parts.h"

/* A stream with no more than this under way may use the part of the ring that the others leave free. */
enum { LIGHT = 8 << 10 };
/* Waiting for more would gain nothing. */
enum { WORTH_SENDING = 32 << 10 };

_Atomic unsigned trunk_unsent_frames;
static struct trunk *_Atomic unsent;

static bool has_room(const struct trunk *trunk, size_t length, bool light)
{
	const struct link *carrier = trunk->carrier;

	return trunk->appended + sizeof(struct trunk_frame) + length - carrier->acked <=
	       (light ? carrier->window : carrier->window / 4 * 3);
}

/* A frame ends where the staged bytes begin, so that those before them are not hidden too. */
static size_t next_length(const struct stream_link *self)
{
	return least((self->framed < self->to_show ? self->to_show : self->to_send) - self->framed, FRAME_LONGEST);
}

static void append(struct trunk *trunk, struct stream_link *self)
{
	struct byte_ring ring = { trunk->carrier->tx_ring, trunk->carrier->window };
	size_t length = next_length(self);
	unsigned flags = self->framed + length == self->to_show ? 0 : FRAME_MORE;

	check_held(&trunk->lock);
	trunk_frame_put(ring, trunk->appended, (struct trunk_frame){ self->peer_tag, length, flags, self->to_credit });
	trunk->appended += sizeof(struct trunk_frame);
	ring_copy(ring, trunk->appended, (struct byte_ring){ self->link.tx_ring, self->link.tx_size }, self->framed,
		  length);
	trunk->appended += length;
	self->framed += length;
}

static void join_backlog(struct trunk *trunk, struct stream_link *self)
{
	TAILQ_INSERT_TAIL(&trunk->backlog, self, in_backlog);
	self->queued = true;
}

static void leave_backlog(struct trunk *trunk, struct stream_link *self)
{
	TAILQ_REMOVE(&trunk->backlog, self, in_backlog);
	self->queued = false;
}

static void serve_backlog(struct trunk *trunk)
{
	for (struct stream_link *self;
	     (self = TAILQ_FIRST(&trunk->backlog)) && has_room(trunk, next_length(self), false);) {
		leave_backlog(trunk, self);
		append(trunk, self);
		if (self->framed != self->to_send)
			join_backlog(trunk, self);
	}
}

static void send_now(struct trunk *trunk)
{
	struct link *carrier = trunk->carrier;

	if (!carrier)
		return;
	lock(&trunk->lock);
	carrier->ops->refresh_tx(carrier);
	serve_backlog(trunk);

	size_t length = trunk->appended - carrier->written;
	bool waiting = !TAILQ_EMPTY(&trunk->backlog) && !trunk->failure;

	trunk->sent = trunk->appended;
	unlock(&trunk->lock);
	if ((length && carrier->ops->publish(carrier, length)) || waiting)
		trunk_wake(trunk);
}

void trunk_send(struct trunk *trunk)
{
	duty_do(&trunk->sending, send_now, trunk);
}

static void leave_unsent(struct trunk *trunk)
{
	if (!load_relaxed(&trunk->listed) && !atomic_exchange(&trunk->listed, true)) {
		trunk->next_unsent = load_relaxed(&unsent);
		while (!atomic_compare_exchange_weak(&unsent, &trunk->next_unsent, trunk))
			continue;
	}
	/* After the listing, so that whoever resets the count finds the trunk. */
	trunk_unsent_frames++;
}

void trunk_send_all(void)
{
	trunk_unsent_frames = 0;
	for (struct trunk *trunk = atomic_exchange(&unsent, NULL), *next; trunk; trunk = next) {
		next = trunk->next_unsent;
		trunk->listed = false;
		trunk_send(trunk);
	}
}

/* A credit, or a stream with little under way, passes the others' backlog. */
static bool may_append_now(const struct trunk *trunk, const struct stream_link *self)
{
	bool light = self->framed == self->to_send || self->to_send - self->link.acked <= LIGHT;

	return self->to_send - self->framed <= FRAME_LONGEST && has_room(trunk, next_length(self), light) &&
	       (light || TAILQ_EMPTY(&trunk->backlog));
}

void trunk_queue(struct stream_link *self)
{
	struct trunk *trunk = self->trunk;
	uint64_t to_show = self->link.written - self->link.staged;
	bool only_credit = self->to_send == self->link.written && self->to_show == to_show;

	lock(&trunk->lock);
	self->to_send = self->link.written;
	self->to_show = to_show;
	self->to_credit = self->link.consumed;
	if (!self->queued && may_append_now(trunk, self))
		append(trunk, self);
	else if (!self->queued)
		join_backlog(trunk, self);

	/* A writer may be waiting for the credit, and a backlog moves only when somebody sends. */
	bool urgent = only_credit || self->queued || trunk->appended - trunk->sent >= WORTH_SENDING;

	unlock(&trunk->lock);
	if (urgent)
		trunk_send(trunk);
	else
		leave_unsent(trunk);
}

void trunk_unqueue(struct stream_link *self)
{
	lock(&self->trunk->lock);
	if (self->queued)
		leave_backlog(self->trunk, self);
	unlock(&self->trunk->lock);
}

void trunk_forget_unsent(void)
{
	trunk_unsent_frames = 0;
	unsent = NULL;
}
