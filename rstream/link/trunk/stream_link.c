/* One stream's link on a trunk, and its buffers. */
#include "rstream/base/pool.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/trunk/buffer.h"
#include "rstream/link/trunk/parts.h"

enum { PIECE = 64 << 10 };

static struct byte_ring rx_buffer(const struct link *link)
{
	return (struct byte_ring){ link->rx_ring, link->rx_size };
}

static struct byte_ring tx_buffer(const struct link *link)
{
	return (struct byte_ring){ link->tx_ring, link->tx_size };
}

static void set_to_sweep(struct stream_link *self, bool wanted)
{
	uint32_t slot = self->tag % PEER_STREAMS;
	_Atomic uint64_t *word = &self->trunk->streams->to_sweep[slot / 64];
	uint64_t bit = UINT64_C(1) << slot % 64;

	self->to_sweep = wanted;
	if (wanted)
		*word |= bit;
	else
		*word &= ~bit;
}

void stream_link_mark(struct stream_link *self)
{
	set_to_sweep(self, true);
	trunk_wake(self->trunk);
}

/* A larger buffer that holds the same bytes, from `first` up to `end`, and room for `more`. */
static struct byte_ring enlarge(struct stream_link *self, struct byte_ring old, uint64_t first, uint64_t end,
				size_t more)
{
	struct byte_ring larger = buffer_get(end - first + more, self->link.window);

	if (larger.bytes) {
		ring_copy(larger, first, old, first, end - first);
		stream_link_stir(self);
	}
	return larger;
}

static void replace_rx_buffer(struct link *link, struct byte_ring buffer)
{
	buffer_put(rx_buffer(link));
	link->rx_ring = buffer.bytes;
	link->rx_size = buffer.size;
}

static void replace_tx_buffer(struct link *link, struct byte_ring buffer)
{
	buffer_put(tx_buffer(link));
	link->tx_ring = buffer.bytes;
	link->tx_size = buffer.size;
}

bool stream_link_make_room(struct stream_link *self, size_t length)
{
	struct link *link = &self->link;
	struct byte_ring larger = enlarge(self, rx_buffer(link), link->consumed - link->rx_origin,
					  link->received + self->hidden - link->rx_origin, length);

	if (larger.bytes)
		replace_rx_buffer(link, larger);
	return larger.bytes;
}

static bool grow(struct link *link, size_t length)
{
	struct stream_link *self = stream_link_of(link);
	struct byte_ring larger =
		enlarge(self, tx_buffer(link), link->acked - link->tx_origin, link->written - link->tx_origin, length);

	if (larger.bytes)
		replace_tx_buffer(link, larger);
	return larger.bytes;
}

void stream_link_sweep(struct stream_link *self)
{
	struct link *link = &self->link;
	uint64_t traffic = link->written + link->received + link->consumed;
	bool rested = traffic == self->swept;

	self->swept = traffic;
	if (!rested)
		return;
	trunk_gather(self);
	if (self->credited != link->consumed)
		trunk_send_update(self, false);
	if (link->rx_size && !link_unread(link) && !self->hidden)
		replace_rx_buffer(link, (struct byte_ring){ 0 });
	/* A frozen residue is still to be replayed. */
	if (link->tx_size && link->acked == link->written && !link->tx_frozen)
		replace_tx_buffer(link, (struct byte_ring){ 0 });
	/* What is left waits for a read or a frame, and either stirs it again. */
	set_to_sweep(self, false);
}

static void refresh(struct link *link)
{
	struct trunk *trunk = stream_link_of(link)->trunk;
	enum link_state state = load_acquire(&trunk->state);

	if (unlikely(load_relaxed(&trunk->retired))) {
		link->tx_frozen = true;
		link->failure = link->failure ?: REASON_SLOW_READER;
	}
	if (likely(state <= link->state))
		return;
	link->state = state;
	link->failure = trunk->failure;
	if (state == LINK_UP)
		return;
	link->congested = false;
	link->durable &= trunk->ended_in_order;
	if (!trunk->ended_in_order)
		return;
	link->failure = REASON_PEER_DIED;
	stream_link_show_hidden(stream_link_of(link));
}

static void refresh_tx(struct link *link)
{
	refresh(link);
	if (unlikely(fabric_cannot_send(stream_link_of(link)->trunk->carrier)))
		link->failure = link->failure ?: REASON_LINK_FAILED;
}

static void freeze_tx(struct link *link)
{
	struct stream_link *self = stream_link_of(link);

	link->tx_frozen = true;
	trunk_gather(self);
	if (self->marked || !self->addressed || self->trunk->state != LINK_UP)
		return;
	self->marked = true;
	if (self->trunk->durable)
		trunk_send_marker(self);
	else if (self->credited != link->consumed)
		trunk_send_update(self, false);
}

static size_t reserve(struct link *link, size_t length)
{
	return trunk_reserve(stream_link_of(link), length);
}

static bool has_stopped(struct stream_link *self)
{
	return self->link.state != LINK_UP || self->link.tx_frozen || load_relaxed(&self->trunk->retired);
}

static bool add_bytes(struct link *link, size_t length, uint64_t staged)
{
	struct stream_link *self = stream_link_of(link);

	if (unlikely(has_stopped(self))) {
		trunk_reserve(self, 0);
		/* The buffer now holds bytes that may have to be replayed, so no sweep may take it. */
		freeze_tx(link);
		return false;
	}

	bool reserved = self->reserved;

	if (length && !trunk_send_bytes(self, length, staged)) {
		/* Reserved bytes are refused only by a trunk that is ending. */
		if (reserved)
			freeze_tx(link);
		return false;
	}
	link->written += length;
	link->staged = staged;
	if (!length)
		trunk_send_update(self, true);
	return true;
}

static bool publish(struct link *link, size_t length)
{
	return add_bytes(link, length, 0);
}

static bool stage(struct link *link, size_t length)
{
	return add_bytes(link, length, link->staged + length);
}

static bool send_directly(struct link *link, const void *bytes, size_t length)
{
	struct stream_link *self = stream_link_of(link);

	if (has_stopped(self) || !trunk_send_directly(self, bytes, length))
		return false;
	link->written += length;
	link->staged = 0;
	stream_link_stir(self);
	return true;
}

static uint8_t *find_unread(const struct link *link, uint64_t offset, size_t *length)
{
	const struct trunk *trunk = container_of(link, struct stream_link, link)->trunk;

	return extents_span(&trunk->streams->received, carrier_ring(trunk, false), stream_link_bytes(link, false),
			    offset, length);
}

static void take_staged(struct link *link)
{
	stream_link_show_hidden(stream_link_of(link));
}

static bool release(struct link *link, size_t length)
{
	struct stream_link *self = stream_link_of(link);

	link->consumed += length;
	stream_link_stir(self);
	if (unlikely(trunk_frame_credit_is_due(link->window, link->consumed - self->credited)))
		trunk_send_update(self, false);
	return true;
}

static void address(struct link *link, uint64_t own_handle, uint64_t peer_handle)
{
	struct stream_link *self = stream_link_of(link);
	struct trunk *trunk = self->trunk;

	if (self->addressed)
		return;
	self->addressed = true;
	self->tag = trunk_frame_tag(own_handle);
	self->peer_tag = trunk_frame_tag(peer_handle);
	self->owner->on_trunk = link;
	trunk->slots_used = most(trunk->slots_used, self->tag % PEER_STREAMS + 1);
	trunk->streams->owners[self->tag % PEER_STREAMS] = self->owner;
}

static void close_link(struct link *link)
{
	struct stream_link *self = stream_link_of(link);
	struct trunk *trunk = self->trunk;

	freeze_tx(link);
	trunk_withdraw(self);
	if (self->addressed) {
		self->owner->on_trunk = NULL;
		atomic_compare_exchange_strong(&trunk->streams->owners[self->tag % PEER_STREAMS],
					       &(struct link_owner *){ self->owner }, NULL);
	}
	buffer_put(rx_buffer(link));
	buffer_put(tx_buffer(link));
	pool_put(&all_trunks.link_pool, self);
	/* Under the lock, which the trunk's end takes first, so that no job is posted for one that has ended. */
	lock(&trunk->lock);
	if (--trunk->links == 0)
		loop_post(&trunk->job);
	unlock(&trunk->lock);
}

static const struct link_ops operations = {
	.piece = PIECE,
	.publish = publish,
	.stage = stage,
	.release = release,
	.refresh_tx = refresh_tx,
	.refresh_rx = refresh,
	.close = close_link,
	.grow = grow,
	.reserve = reserve,
	.send_directly = send_directly,
	.find_unread = find_unread,
	.take_staged = take_staged,
	.address = address,
	.freeze_tx = freeze_tx,
};

struct link *stream_link_open(struct trunk *trunk, const struct link_spec *request)
{
	struct stream_link *self = pool_get(&all_trunks.link_pool);

	if (!self)
		return NULL;
	*self = (struct stream_link){
		.link = { .ops = &operations,
			  .window = request->window,
			  .refresh_at = UINT64_MAX,
			  .state = LINK_CONNECTING,
			  .durable = trunk->durable,
			  .sends_directly = trunk_allows_extents(trunk, request->window),
			  .kernel_queues = trunk->durable },
		.trunk = trunk,
		.owner = request->owner,
	};
	trunk->links++;
	return &self->link;
}
