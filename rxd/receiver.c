#include "rxd/receiver.h"

#include "util/payload_copy.h"

#include <string.h>

void receiver_init(struct receiver *receiver, struct heap *heap, size_t capacity)
{
	*receiver = (struct receiver){ .heap = heap, .capacity = capacity };
	list_init(&receiver->ready);
	list_init(&receiver->early);
}

static void close_gap(struct receiver *receiver)
{
	while (!receiver->finished && !list_empty(&receiver->early) &&
	       segment_of(receiver->early.next)->sequence == receiver->next) {
		struct segment *segment = segment_of(list_pop(&receiver->early));

		receiver->next++;
		receiver->early_cost -= packet_cost(segment->length);
		if (segment->length) {
			receiver->ready_cost += packet_cost(segment->length);
			list_append(&receiver->ready, &segment->link);
		} else {
			receiver->finished = true;
			segment_destroy(receiver->heap, segment);
		}
	}
}

/* The packet that closes a gap is never crowded out by those behind it. */
static bool has_room(const struct receiver *receiver, const struct packet *packet)
{
	if (packet->sequence == receiver->next)
		return receiver_room(receiver) || !packet->length;
	return receiver->early_cost + packet_cost(packet->length) <= receiver_room(receiver);
}

static bool keep(struct receiver *receiver, const struct packet *packet)
{
	struct list *place = packet->sequence == receiver->next ? receiver->early.next : &receiver->early;
	struct segment *segment;

	for (; place->previous != &receiver->early; place = place->previous) {
		uint32_t before = segment_of(place->previous)->sequence;

		if (before == packet->sequence)
			return false;
		if (comes_before(before, packet->sequence))
			break;
	}
	segment = segment_create(receiver->heap, packet->sequence, packet->length);
	if (!segment)
		return false;
	payload_copy(segment_body(segment), packet->body, packet->length);
	list_append(place, &segment->link);
	receiver->early_cost += packet_cost(packet->length);
	return true;
}

enum reception receiver_take(struct receiver *receiver, const struct packet *packet, bool reading)
{
	bool direct = reading && packet->length && packet->sequence == receiver->next && list_empty(&receiver->ready);

	if (receiver->finished || packet->sequence - receiver->next >= receiver->window)
		return RECEPTION_DROPPED;
	if (direct)
		receiver->next++;
	else if (!has_room(receiver, packet) || !keep(receiver, packet))
		return RECEPTION_DROPPED;
	close_gap(receiver);
	return direct ? RECEPTION_DIRECT : RECEPTION_KEPT;
}

struct segment *receiver_read(struct receiver *receiver)
{
	struct segment *segment;

	if (list_empty(&receiver->ready))
		return NULL;
	segment = segment_of(list_pop(&receiver->ready));
	receiver->ready_cost -= packet_cost(segment->length);
	return segment;
}

size_t receiver_bitmap(const struct receiver *receiver, uint8_t bitmap[BITMAP_LIMIT])
{
	size_t length = 0;

	list_for_each(node, &receiver->early) {
		uint32_t bit = segment_of(node)->sequence - receiver->next;

		if (bit >= receiver->window)
			break;
		while (length <= bit / 8)
			bitmap[length++] = 0;
		bitmap[bit / 8] |= 1 << bit % 8;
	}
	return length;
}
