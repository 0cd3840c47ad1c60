#include "rxd/segment.h"

struct segment *segment_create(struct heap *heap, uint32_t sequence, size_t length)
{
	struct segment *segment = heap_take(heap, sizeof(*segment) + PACKET_HEADER_SIZE + length);

	if (!segment)
		return NULL;
	*segment = (struct segment){ .sequence = sequence, .length = length };
	list_init(&segment->link);
	list_init(&segment->due);
	return segment;
}

void segment_destroy(struct heap *heap, struct segment *segment)
{
	list_remove(&segment->link);
	list_remove(&segment->due);
	heap_give(heap, segment);
}

void segment_destroy_all(struct heap *heap, struct list *segments)
{
	while (!list_empty(segments))
		segment_destroy(heap, segment_of(list_pop(segments)));
}
