/* Taking frames off a trunk. Few wait in its ring, so a stream that nobody reads holds up no other. */
#include "rstream/base/log.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/trunk/parts.h"

void trunk_fail(struct trunk *trunk, enum reason why)
{
	if (trunk->failure)
		return;
	/* First, since streams that see the failure leave without a marker. */
	fabric_revoke_durability(trunk->carrier);
	if (atomic_compare_exchange_strong(&trunk->failure, &(enum reason){ REASON_NONE }, why))
		log_trace(NULL, "a trunk has ended: %s", reason_words(why));
	loop_post(&trunk->job);
}

static bool keep_in_ring(struct stream_link *self, uint64_t at, size_t length)
{
	struct trunk *trunk = self->trunk;
	struct link *link = &self->link;
	struct extents *extents = &trunk->streams->received;

	if (likely(length < FRAME_LONGEST / 2) || !trunk_allows_extents(trunk, link->window) ||
	    (trunk->in_holder && !link->rx_scattered) || extents_count(extents) == MOST_EXTENTS)
		return false;
	extents_add(extents, (struct extent){ link->received + self->hidden, at, length });
	link->rx_scattered = true;
	trunk->in_holder = self->owner;
	return true;
}

/*
 * Returns how much of the incoming ring is free, up to `opened`. Extents may take up three eighths of it: bulk may use
 * three quarters, and less than a quarter is owed, so the peer has room for a frame even if nobody ever reads.
 */
static uint64_t trim_extents(struct trunk *trunk, uint64_t opened)
{
	struct extents *extents = &trunk->streams->received;
	struct byte_ring ring = carrier_ring(trunk, false);
	struct stream_link *self = trunk_lock_holder(trunk, trunk->in_holder, false);

	if (self) {
		extents_trim(extents, ring, stream_link_bytes(&self->link, false),
			     opened - least(opened, ring.size / 8 * 3));
		self->link.rx_scattered = extents_count(extents);
		unlock(self->owner->lock);
	} else {
		extents_clear(extents);
	}
	if (!extents_count(extents))
		trunk->in_holder = NULL;
	return least(extents_start(extents), opened);
}

static void take_bytes(struct stream_link *self, struct byte_ring ring, uint64_t offset,
		       const struct trunk_frame *frame)
{
	struct link *link = &self->link;
	size_t length = frame->length;

	/* After a gap, nothing more may be taken. The hand-back brings the rest. */
	if (link->state > LINK_UP)
		return;
	if (unlikely(link_unread(link) + self->hidden + length > link->rx_size) &&
	    !stream_link_make_room(self, length)) {
		link->state = LINK_DOWN;
		link->failure = REASON_MEMORY;
		link->durable = false;
		return;
	}
	if (!keep_in_ring(self, offset, length))
		ring_copy((struct byte_ring){ link->rx_ring, link->rx_size },
			  link->received + self->hidden - link->rx_origin, ring, offset, length);
	self->hidden += length;
	if (!(frame->flags & FRAME_MORE) || self->hidden >= link->window / 4)
		stream_link_show_hidden(self);
}

/* Requests and answers then use the same cache lines each time. A frozen link may keep bytes past `written`. */
static void rewind_empty_buffers(struct stream_link *self)
{
	struct link *link = &self->link;

	if (!link_unread(link) && !self->hidden)
		link->rx_origin = link->received;
	if (link->acked == link->written && !link->tx_frozen)
		link->tx_origin = link->written;
}

/* False when the frame breaks a rule. One for a link that has gone is only late. */
static bool deliver(struct trunk *trunk, const struct trunk_frame *frame, struct byte_ring ring, uint64_t offset)
{
	struct stream_link *self = trunk_lock_slot(trunk, frame->tag % PEER_STREAMS);

	if (!self)
		return true;

	struct link *link = &self->link;
	bool late = self->tag != frame->tag;
	uint64_t received = link->received, acked = link->acked;
	enum link_state state = link->state;
	bool durable = link->durable;

	if (late ||
	    !trunk_frame_admit(frame, link->window, link_unread(link) + self->hidden, link->written, &link->acked)) {
		unlock(self->owner->lock);
		return late;
	}
	rewind_empty_buffers(self);
	take_bytes(self, ring, offset, frame);
	link->durable &= !(frame->flags & FRAME_FROZEN);
	stream_link_stir(self);
	if (link->received == received && link->acked == acked && link->state == state && link->durable == durable)
		unlock(self->owner->lock);
	else
		self->owner->changed(self->owner);
	return true;
}

/* These two deliver what begins at *offset, and move that past it. */
static enum trunk_frame_status take_frame(struct trunk *trunk, struct byte_ring ring, uint64_t *offset, uint64_t end)
{
	struct trunk_frame frame;
	enum trunk_frame_status status = trunk_frame_parse(ring, *offset, end - *offset, &frame);

	if (status != FRAME_WHOLE)
		return status;
	if (!deliver(trunk, &frame, ring, *offset + sizeof frame))
		return FRAME_BAD;
	*offset += sizeof frame + frame.length;
	return FRAME_WHOLE;
}

static enum trunk_frame_status take_record(struct trunk *trunk, struct byte_ring ring, uint64_t *offset, uint64_t end)
{
	struct records *records = &trunk->keys->in;
	size_t length;
	enum trunk_frame_status status = record_take(records, ring, *offset, end - *offset, &length);

	if (status != FRAME_WHOLE)
		return status;
	for (uint64_t at = 0; at < length;)
		if (take_frame(trunk, record_text(records), &at, length) != FRAME_WHOLE)
			return FRAME_BAD;
	*offset += length + RECORD_OVERHEAD;
	return FRAME_WHOLE;
}

static void deliver_all(struct trunk *trunk)
{
	struct link *carrier = trunk->carrier;
	struct byte_ring ring = carrier_ring(trunk, false);
	uint64_t offset = load_relaxed(&trunk->opened);
	enum trunk_frame_status status;

	do
		status = (trunk->keys ? take_record : take_frame)(trunk, ring, &offset, carrier->received);
	while (status == FRAME_WHOLE);
	store_relaxed(&trunk->opened, offset);
	if (unlikely(trunk->in_holder))
		offset = trim_extents(trunk, offset);
	if (status == FRAME_BAD)
		trunk_fail(trunk, REASON_PEER_BROKEN);
	else if (offset != carrier->consumed)
		carrier->ops->release(carrier, offset - carrier->consumed);
}

void trunk_tell_streams(struct trunk *trunk)
{
	for (uint32_t slot = 0; slot < trunk->slots_used; slot++) {
		struct stream_link *self = trunk_lock_slot(trunk, slot);

		if (self)
			self->owner->changed(self->owner);
	}
}

static void change_state(struct trunk *trunk, enum link_state state)
{
	trunk->state = state;
	trunk_tell_streams(trunk);
	trunk_wake(trunk);
}

static void receive_now(struct trunk *trunk)
{
	struct link *carrier = trunk->carrier;

	if (!carrier || trunk->state == LINK_DOWN)
		return;
	lock(&trunk->lock);
	carrier->ops->refresh_rx(carrier);

	enum link_state state = carrier->state;
	enum reason why = carrier->failure ?: REASON_LINK_FAILED;
	bool complete = state > LINK_UP && carrier->durable, watching = trunk->out.watching;
	struct link_owner *holder = trunk_holder_in_the_way(trunk);

	unlock(&trunk->lock);
	if (state == LINK_UP && trunk->state == LINK_CONNECTING)
		change_state(trunk, LINK_UP);
	if (!trunk->failure)
		deliver_all(trunk);
	trunk->ended_in_order = complete && !trunk->failure && load_relaxed(&trunk->opened) == carrier->received;
	if (state > LINK_UP)
		trunk_fail(trunk, why);
	if (trunk->failure)
		change_state(trunk, LINK_DOWN);
	if (unlikely(holder))
		trunk_trim_holder(trunk, holder);
	if (watching || trunk->state == LINK_DOWN)
		trunk_give_turns(trunk);
}

void trunk_receive(struct trunk *trunk)
{
	duty_do(&trunk->receiving, receive_now, trunk);
}

/* trunk_receive would leave the frames to a thread that has the duty, and that one may be far from done. */
void trunk_drain(struct trunk *trunk)
{
	fabric_drain(trunk->carrier);
	lock(&trunk->receiving.lock);
	receive_now(trunk);
	unlock(&trunk->receiving.lock);
	/* For any thread that found the duty taken meanwhile. */
	trunk_receive(trunk);
}
