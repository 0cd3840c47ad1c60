/*
 * Putting frames on a trunk. A frame is handed to the carrier during its write, so a write is taken only if the carrier
 * has room for it. Streams that find none wait their turn.
 */
#include "rstream/base/clock.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/trunk/parts.h"

/* A stream with no more than this under way passes those that wait. */
enum { LIGHT = 8 << 10 };
/* Waiting for more would gain nothing. */
enum { WORTH_PUSHING = 32 << 10 };
enum { TURNS_AT_ONCE = 16, PREFETCHED = 192 };
enum { FRAME_OVERHEAD = sizeof(struct trunk_frame) + RECORD_OVERHEAD };
/* The most that the kernel charges for a send, apart from an eighth on top of its bytes. */
enum { SEND_COST = 2 << 10 };

/* Each leaves the carrier's size, shifted right by its value, to the later ones. */
enum claim { CLAIM_BULK = 2, CLAIM_LIGHT = 3, CLAIM_MARKER = 6 };

static const uint64_t LONGEST_FULL = 200 * MILLISECOND;

struct trunks all_trunks = { .pool = POOL_OF(struct trunk), .link_pool = POOL_OF(struct stream_link) };

static size_t cost_of(size_t length)
{
	size_t bytes = length + (length / FRAME_LONGEST + 1) * FRAME_OVERHEAD;

	return bytes + bytes / 8 + SEND_COST;
}

/* Extents may take up five eighths of the ring, which leaves room for a frame in the share of bulk. */
static uint64_t oldest_allowed(const struct trunk *trunk)
{
	const struct link *carrier = trunk->carrier;

	return carrier->written - least(carrier->written, carrier->window / 8 * 5);
}

static void trim(struct stream_link *self, uint64_t keep_from)
{
	struct trunk *trunk = self->trunk;
	struct extents *extents = &trunk->streams->sent;

	check_held(&trunk->lock);
	extents_trim(extents, carrier_ring(trunk, true), stream_link_bytes(&self->link, true), keep_from);
	self->tx_scattered = extents_count(extents);
	trunk->out.holder = self->tx_scattered ? self->owner : NULL;
}

void trunk_gather(struct stream_link *self)
{
	if (!self->tx_scattered)
		return;
	lock(&self->trunk->lock);
	trim(self, UINT64_MAX);
	unlock(&self->trunk->lock);
}

struct link_owner *trunk_holder_in_the_way(const struct trunk *trunk)
{
	struct link_owner *holder = trunk->out.holder;

	return holder && extents_start(&trunk->streams->sent) < oldest_allowed(trunk) ? holder : NULL;
}

void trunk_trim_holder(struct trunk *trunk, struct link_owner *holder)
{
	struct stream_link *self = trunk_lock_holder(trunk, holder, true);

	if (!self)
		return;
	lock(&trunk->lock);
	trim(self, oldest_allowed(trunk));
	unlock(&trunk->lock);
	unlock(holder->lock);
}

/* How many of a stream's bytes fit; negative if not even an empty frame does. */
static int64_t known_room(const struct trunk *trunk, enum claim claim)
{
	const struct link *carrier = trunk->carrier;
	const struct trunk_output *out = &trunk->out;
	uint64_t kept = out->holder ? least(carrier->acked, extents_start(&trunk->streams->sent)) : carrier->acked;
	int64_t in_ring = (int64_t)(kept + carrier->window - carrier->written) - (carrier->window >> claim);
	int64_t in_kernel = ((int64_t)out->room.free - (int64_t)(out->room.size >> claim) - SEND_COST) * 8 / 9;
	int64_t room = (in_ring < in_kernel ? in_ring : in_kernel) - (int64_t)out->reserved;

	return room < 0 ? room : room - (room / FRAME_LONGEST + 1) * FRAME_OVERHEAD;
}

/* The kernel is asked only when the estimate has run out. Other carriers count messages, and answer cheaply. */
static int64_t find_room(struct trunk *trunk, enum claim claim, size_t wanted)
{
	check_held(&trunk->lock);
	if (unlikely(trunk->failure))
		return -1;

	int64_t room = known_room(trunk, claim);

	if (likely(trunk->durable && room >= (int64_t)wanted))
		return room;
	trunk->carrier->ops->refresh_tx(trunk->carrier);
	if (!fabric_room(trunk->carrier, &trunk->out.room))
		trunk->out.room.free = 0;
	return known_room(trunk, claim);
}

static void join_queue(struct stream_link *self, struct link_queue *queue)
{
	struct trunk *trunk = self->trunk;

	if (self->queue || trunk->failure)
		return;
	self->queue = queue;
	TAILQ_INSERT_TAIL(queue, self, in_queue);
	if (!trunk->out.watching)
		fabric_watch_room(trunk->carrier, true);
	trunk->out.watching = true;
	trunk_wake(trunk);
}

static void leave_queue(struct stream_link *self)
{
	if (self->queue)
		TAILQ_REMOVE(self->queue, self, in_queue);
	self->queue = NULL;
}

static void refuse(struct stream_link *self, bool had_turn)
{
	struct trunk_output *out = &self->trunk->out;
	uint64_t now = clock_now();

	out->full_since = out->full_since ?: now;
	/* Each of thousands of writes toward a stopped peer would otherwise wait as long again. */
	if (now - out->full_since >= LONGEST_FULL && !self->trunk->failure)
		return;
	self->link.congested = true;
	join_queue(self, had_turn ? &out->overdue : &out->waiting);
}

/* Returns how many bytes the stream may send now, which is 0 or at least `fewest`. */
static size_t admit(struct stream_link *self, size_t length, size_t fewest)
{
	struct trunk *trunk = self->trunk;

	if (unlikely(self->tx_scattered))
		trim(self, oldest_allowed(trunk));

	bool light = self->link.written + length - self->link.acked <= LIGHT, had_turn = self->has_turn;
	bool is_next = light || had_turn || !trunk_first_waiting(trunk);
	int64_t room = is_next ? find_room(trunk, light ? CLAIM_LIGHT : CLAIM_BULK, length) : -1;

	self->has_turn = false;
	if (unlikely(room < (int64_t)fewest)) {
		refuse(self, had_turn);
		return 0;
	}
	trunk->out.full_since = 0;
	return least(length, (size_t)room);
}

static void cancel_reservation(struct stream_link *self)
{
	self->trunk->out.reserved -= self->reserved ? cost_of(self->reserved) : 0;
	self->reserved = 0;
}

size_t trunk_reserve(struct stream_link *self, size_t length)
{
	struct trunk *trunk = self->trunk;

	lock(&trunk->lock);
	cancel_reservation(self);
	if (length && (self->reserved = admit(self, length, least(length, FRAME_LONGEST))))
		trunk->out.reserved += cost_of(self->reserved);
	unlock(&trunk->lock);
	return self->reserved;
}

/* Returns the offset in the carrier's ring that follows the frame. */
static uint64_t put_frame(struct stream_link *self, uint64_t at, uint64_t offset, size_t length, unsigned flags)
{
	const struct trunk *trunk = self->trunk;
	struct byte_ring ring = carrier_ring(trunk, true);
	struct byte_ring bytes = { self->link.tx_ring, self->link.tx_size };
	struct trunk_frame frame = { self->peer_tag, length, flags, self->link.consumed };

	if (!trunk->keys) {
		trunk_frame_put(ring, at, frame);
		ring_copy(ring, at + sizeof frame, bytes, offset, length);
		return at + sizeof frame + length;
	}

	struct records *records = &trunk->keys->out;

	trunk_frame_put(record_text(records), 0, frame);
	ring_copy(record_text(records), sizeof frame, bytes, offset, length);
	record_put(records, ring, at, sizeof frame + length);
	return at + FRAME_OVERHEAD + length;
}

/* Sends the frames that end at this offset of the carrier, and hold so many of the stream's bytes. */
static bool publish_frames(struct stream_link *self, uint64_t end, size_t length)
{
	struct trunk *trunk = self->trunk;
	struct link *carrier = trunk->carrier;

	check_held(&trunk->lock);
	trunk->out.room.free -= least(trunk->out.room.free, cost_of(length));
	if (!carrier->ops->publish(carrier, end - carrier->written))
		return false;
	for (size_t ahead = 0; ahead < PREFETCHED; ahead += 64)
		__builtin_prefetch(carrier->tx_ring + ((end + ahead + 64) & (carrier->window - 1)), 1);
	self->credited = self->link.consumed;
	self->owes_frame = false;
	trunk_wake(trunk);
	return true;
}

/* Sends so many bytes from `written` on, for which there is room. The flags are those of the last frame. */
static bool send_frames(struct stream_link *self, size_t length, unsigned flags)
{
	uint64_t at = self->trunk->carrier->written, offset = self->link.written - self->link.tx_origin;
	size_t left = length;

	for (; left > FRAME_LONGEST; left -= FRAME_LONGEST, offset += FRAME_LONGEST)
		at = put_frame(self, at, offset, FRAME_LONGEST, FRAME_MORE);
	return publish_frames(self, put_frame(self, at, offset, left, flags), length);
}

static bool copy_from_program(struct byte_ring ring, uint64_t at, const uint8_t *bytes, size_t length)
{
	size_t first = length;
	uint8_t *span = link_span(ring.bytes, ring.size, at, &first);

	return user_copy(span, bytes, first) && user_copy(ring.bytes, bytes + first, length - first);
}

static bool send_extents(struct stream_link *self, const uint8_t *bytes, size_t length)
{
	struct trunk *trunk = self->trunk;
	struct extents *extents = &trunk->streams->sent;
	struct byte_ring ring = carrier_ring(trunk, true);
	uint64_t at = trunk->carrier->written;
	uint32_t end = extents->end;
	bool copied = true;

	for (size_t done = 0, piece; copied && (piece = least(length - done, FRAME_LONGEST)); done += piece) {
		struct trunk_frame frame = { self->peer_tag, piece, done + piece < length ? FRAME_MORE : 0,
					     self->link.consumed };

		trunk_frame_put(ring, at, frame);
		at += sizeof frame;
		copied = copy_from_program(ring, at, bytes + done, piece);
		extents_add(extents, (struct extent){ self->link.written + done, at, piece });
		at += piece;
	}
	if (!copied || !publish_frames(self, at, length)) {
		extents->end = end;
		return false;
	}
	self->tx_scattered = true;
	trunk->out.holder = self->owner;
	return true;
}

static void push(struct trunk *trunk)
{
	if (trunk->out.pushed != trunk->carrier->written)
		fabric_push(trunk->carrier);
	trunk->out.pushed = trunk->carrier->written;
}

static void leave_unsent(struct trunk *trunk)
{
	if (!load_relaxed(&trunk->listed) && !atomic_exchange(&trunk->listed, true)) {
		trunk->next_unsent = load_relaxed(&all_trunks.unsent);
		while (!atomic_compare_exchange_weak(&all_trunks.unsent, &trunk->next_unsent, trunk))
			continue;
	}
	/* After the listing, so that whoever resets the count finds the trunk. */
	all_trunks.unsent_frames++;
}

static void finish_write(struct stream_link *self, bool sent)
{
	struct trunk *trunk = self->trunk;
	bool plenty = trunk->carrier->written - trunk->out.pushed >= WORTH_PUSHING;

	cancel_reservation(self);
	if (plenty)
		push(trunk);
	unlock(&trunk->lock);
	if (sent && !plenty)
		leave_unsent(trunk);
}

bool trunk_send_bytes(struct stream_link *self, size_t length, bool staged)
{
	lock(&self->trunk->lock);

	bool fits = length <= self->reserved ? !self->trunk->failure : admit(self, length, length);
	bool sent = fits && send_frames(self, length, staged ? FRAME_MORE : 0);

	finish_write(self, sent);
	return sent;
}

bool trunk_send_directly(struct stream_link *self, const uint8_t *bytes, size_t length)
{
	struct trunk *trunk = self->trunk;

	lock(&trunk->lock);

	bool sent = length <= self->reserved && !trunk->failure && (!trunk->out.holder || self->tx_scattered) &&
		    extents_count(&trunk->streams->sent) + length / FRAME_LONGEST < MOST_EXTENTS &&
		    send_extents(self, bytes, length);

	if (sent)
		finish_write(self, true);
	else
		unlock(&trunk->lock);
	return sent;
}

static bool send_empty(struct stream_link *self, enum claim claim, unsigned flags)
{
	bool sent = find_room(self->trunk, claim, 0) >= 0 &&
		    send_frames(self, 0, flags | (self->link.staged ? FRAME_MORE : 0));

	if (sent)
		push(self->trunk);
	return sent;
}

void trunk_send_update(struct stream_link *self, bool shows_staged)
{
	struct trunk *trunk = self->trunk;

	if (self->owes_frame && !shows_staged)
		return;
	lock(&trunk->lock);
	if (!send_empty(self, shows_staged ? CLAIM_MARKER : CLAIM_LIGHT, 0)) {
		self->owes_frame = true;
		join_queue(self, &trunk->out.waiting);
	}
	unlock(&trunk->lock);
}

static bool may_end_in_order(struct trunk *trunk)
{
	return !trunk->failure && fabric_room(trunk->carrier, &(struct kernel_room){ 0 });
}

/* Failing the trunk would also stop the reading, of what may be a dead peer's last frames. */
void trunk_send_marker(struct stream_link *self)
{
	struct trunk *trunk = self->trunk;

	lock(&trunk->lock);
	if (!trunk->retired && !send_empty(self, CLAIM_MARKER, FRAME_FROZEN) && may_end_in_order(trunk)) {
		fabric_revoke_durability(trunk->carrier);
		trunk->retired = true;
		loop_post(&trunk->job);
	}
	unlock(&trunk->lock);
}

void trunk_withdraw(struct stream_link *self)
{
	lock(&self->trunk->lock);
	cancel_reservation(self);
	leave_queue(self);
	unlock(&self->trunk->lock);
}

/* The turns that are given together all go to one queue, or the overdue might find the room used again. */
static bool take_next_turn(struct trunk *trunk, struct link_queue **queue, uint32_t *slot)
{
	lock(&trunk->lock);

	struct stream_link *self = trunk_first_waiting(trunk);
	bool due = self && (!*queue || self->queue == *queue) &&
		   find_room(trunk, CLAIM_BULK, FRAME_LONGEST) >= FRAME_LONGEST;

	if (due) {
		*queue = self->queue;
		*slot = self->tag % PEER_STREAMS;
		trunk->out.full_since = 0;
		leave_queue(self);
	} else if ((!self || trunk->failure) && trunk->out.watching) {
		trunk->out.watching = false;
		fabric_watch_room(trunk->carrier, false);
	}
	unlock(&trunk->lock);
	return due;
}

/* If these leave the room unused, the next progress brings us back. */
void trunk_give_turns(struct trunk *trunk)
{
	struct link_queue *queue = NULL;
	uint32_t slot = 0;

	for (unsigned i = 0; i < TURNS_AT_ONCE && take_next_turn(trunk, &queue, &slot); i++) {
		struct stream_link *self = trunk_lock_slot(trunk, slot);

		if (!self)
			continue;
		self->has_turn = self->link.congested;
		self->link.congested = false;
		if (self->owes_frame) {
			self->owes_frame = false;
			trunk_send_update(self, false);
		}
		self->owner->changed(self->owner);
	}
}

void trunk_send_all(void)
{
	all_trunks.unsent_frames = 0;
	for (struct trunk *trunk = atomic_exchange(&all_trunks.unsent, NULL), *next; trunk; trunk = next) {
		next = trunk->next_unsent;
		trunk->listed = false;
		lock(&trunk->lock);
		if (trunk->carrier)
			push(trunk);
		unlock(&trunk->lock);
	}
}
