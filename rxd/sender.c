#include "rxd/sender.h"

#include "util/payload_copy.h"

#include <string.h>

/* How many later transmissions may overtake a packet before it counts as lost. */
enum { REORDERING = 3 };

/* What one packet's acknowledgements came to. */
struct harvest {
	size_t bytes;
	uint64_t sent_at; /* of the latest segment that gives a clear round trip */
	uint32_t echo;
};

void sender_init(struct sender *sender, struct heap *heap, uint32_t first_sequence)
{
	*sender = (struct sender){ .heap = heap, .first = first_sequence, .next = first_sequence };
	list_init(&sender->unacknowledged);
	list_init(&sender->due);
}

static void take_out_of_flight(struct sender *sender, struct segment *segment)
{
	if (segment->in_flight)
		sender->in_flight -= segment_size(segment);
	if (list_linked(&segment->due))
		sender->due_bytes -= segment_size(segment);
	segment->in_flight = false;
	list_remove(&segment->due);
}

static void make_due(struct sender *sender, struct segment *segment, struct list *place)
{
	list_append(place, &segment->due);
	sender->due_bytes += segment_size(segment);
}

static struct segment *add_segment(struct sender *sender, size_t length)
{
	struct segment *segment = segment_create(sender->heap, sender->next, length);

	if (!segment)
		return NULL;
	sender->next++;
	sender->cost += packet_cost(length);
	list_append(&sender->unacknowledged, &segment->link);
	make_due(sender, segment, &sender->due);
	return segment;
}

static bool has_room(const struct sender *sender, size_t length)
{
	return sender->next - sender->first < sender->window &&
	       sender->cost + packet_cost(length) <= sender->peer_room &&
	       sender->in_flight + sender->due_bytes < sender->congestion.window;
}

static void copy_out(struct unsent *unsent, uint8_t *destination, size_t length)
{
	unsent->length -= length;
	while (length) {
		size_t step = smaller(length, unsent->parts->iov_len - unsent->offset);

		destination =
			payload_copy(destination, (const uint8_t *)unsent->parts->iov_base + unsent->offset, step);
		length -= step;
		unsent->offset += step;
		if (unsent->offset == unsent->parts->iov_len) {
			unsent->parts++;
			unsent->offset = 0;
		}
	}
}

unsigned sender_write(struct sender *sender, struct unsent *unsent, unsigned limit)
{
	unsigned count = 0;

	for (; count < limit && unsent->length; count++) {
		size_t length = smaller(unsent->length, sender->body_size);
		struct segment *segment = has_room(sender, length) ? add_segment(sender, length) : NULL;

		if (!segment)
			break;
		copy_out(unsent, segment_body(segment), length);
		if (!has_room(sender, sender->body_size))
			segment->flags = PACKET_ACK_NOW;
	}
	return count;
}

bool sender_finish(struct sender *sender)
{
	sender->probing = true;
	return add_segment(sender, 0);
}

struct segment *sender_next(struct sender *sender, uint32_t stamp, uint64_t now)
{
	struct segment *segment;

	if (list_empty(&sender->due) || (sender->in_flight >= sender->congestion.window && !sender->probing))
		return NULL;
	segment = owner_of(sender->due.next, struct segment, due);
	take_out_of_flight(sender, segment);
	sender->probing = false;
	sender->in_flight += segment_size(segment);
	if (segment->sent)
		segment->flags = PACKET_ACK_NOW;
	else
		segment->first_stamp = stamp;
	segment->sent = segment->in_flight = true;
	segment->stamp = stamp;
	segment->sent_at = now;
	return segment;
}

bool sender_plausible(const struct sender *sender, const struct packet *packet)
{
	return !comes_before(sender->next, packet->ack);
}

/* A repeated segment gives a round trip only if the echo shows which transmission arrived. */
static void reap(struct sender *sender, struct segment *segment, struct harvest *harvest)
{
	if (segment->selected)
		return;
	segment->selected = true;
	take_out_of_flight(sender, segment);
	harvest->bytes += segment_size(segment);
	if (segment->sent && (segment->stamp == segment->first_stamp || segment->stamp == harvest->echo))
		harvest->sent_at = larger(harvest->sent_at, segment->sent_at);
}

static bool is_selected(const struct packet *packet, uint32_t sequence)
{
	uint32_t bit = sequence - packet->ack;

	return bit / 8 < packet->length && packet->body[bit / 8] >> bit % 8 & 1;
}

static bool is_lost(const struct sender *sender, const struct segment *segment, uint32_t echo, uint64_t now)
{
	uint64_t patience = sender->congestion.round_trip + sender->congestion.round_trip / 4;

	return segment->in_flight && comes_before(segment->stamp, echo) &&
	       (echo - segment->stamp >= REORDERING || now - segment->sent_at > patience);
}

static void declare_lost(struct sender *sender, struct segment *segment, uint32_t stamp)
{
	take_out_of_flight(sender, segment);
	make_due(sender, segment, &sender->due);
	if (sender->recovering && !comes_before(sender->recovery_stamp, segment->stamp))
		return;
	congestion_lost(&sender->congestion);
	sender->recovering = true;
	sender->recovery_stamp = stamp;
}

/* Only an ACK packet lists all that has arrived, so only it can show what has not. */
static void read_bitmap(struct sender *sender, const struct packet *packet, struct harvest *harvest, uint32_t stamp,
			uint64_t now)
{
	list_for_each(node, &sender->unacknowledged) {
		struct segment *segment = segment_of(node);

		if (!segment->sent || comes_before(packet->echo, segment->first_stamp))
			break;
		if (is_selected(packet, segment->sequence))
			reap(sender, segment, harvest);
		else if (is_lost(sender, segment, packet->echo, now))
			declare_lost(sender, segment, stamp);
	}
}

bool sender_acknowledge(struct sender *sender, const struct packet *packet, uint32_t stamp, uint64_t now)
{
	struct harvest harvest = { .echo = packet->echo };
	uint32_t first = sender->first;

	for (; comes_before(sender->first, packet->ack) && !sender_idle(sender); sender->first++) {
		struct segment *segment = segment_of(list_pop(&sender->unacknowledged));

		reap(sender, segment, &harvest);
		take_out_of_flight(sender, segment);
		sender->cost -= packet_cost(segment->length);
		segment_destroy(sender->heap, segment);
	}
	sender->peer_room = packet->room;
	if (packet->type == PACKET_ACK)
		read_bitmap(sender, packet, &harvest, stamp, now);
	if (harvest.sent_at)
		congestion_sample(&sender->congestion, now - harvest.sent_at);
	if (sender->recovering && comes_before(sender->recovery_stamp, packet->echo) && list_empty(&sender->due))
		sender->recovering = false;
	if (!sender->recovering)
		congestion_acknowledged(&sender->congestion, harvest.bytes, sender->peer_capacity);
	return harvest.bytes || first != sender->first;
}

void sender_probe(struct sender *sender)
{
	struct segment *oldest = segment_of(sender->unacknowledged.next);

	take_out_of_flight(sender, oldest);
	make_due(sender, oldest, sender->due.next);
	sender->probing = true;
}
