#include "rxd/segment.h"

enum { SPARE_BYTES = 2 << 20 }; /* in each class */

static const size_t packet_sizes[SEGMENT_CLASSES] = { 512, 1536, PACKET_SIZE_LIMIT };

void segment_pools_init(struct segment_pools *pools)
{
	for (int i = 0; i < SEGMENT_CLASSES; i++)
		buffer_pool_init(&pools->classes[i], sizeof(struct segment) + packet_sizes[i],
				 SPARE_BYTES / packet_sizes[i]);
}

void segment_pools_drain(struct segment_pools *pools)
{
	for (int i = 0; i < SEGMENT_CLASSES; i++)
		buffer_pool_drain(&pools->classes[i]);
}

/* NULL for a size that would waste most of a large buffer; those come from malloc. */
static struct buffer_pool *pool_for(struct segment_pools *pools, size_t length)
{
	size_t size = PACKET_HEADER_SIZE + length;

	if (size <= packet_sizes[1])
		return &pools->classes[size > packet_sizes[0]];
	return size > PACKET_SIZE_LIMIT / 2 ? &pools->classes[2] : NULL;
}

struct segment *segment_create(struct segment_pools *pools, uint32_t sequence, size_t length)
{
	struct buffer_pool *pool = pool_for(pools, length);
	struct segment *segment = pool ? buffer_take(pool) : malloc(sizeof(*segment) + PACKET_HEADER_SIZE + length);

	if (!segment)
		return NULL;
	*segment = (struct segment){ .sequence = sequence, .length = length };
	list_init(&segment->link);
	list_init(&segment->due);
	return segment;
}

void segment_destroy(struct segment_pools *pools, struct segment *segment)
{
	struct buffer_pool *pool = pool_for(pools, segment->length);

	list_remove(&segment->link);
	list_remove(&segment->due);
	if (pool)
		buffer_give(pool, segment);
	else
		free(segment);
}

void segment_destroy_all(struct segment_pools *pools, struct list *segments)
{
	while (!list_empty(segments))
		segment_destroy(pools, segment_of(list_pop(segments)));
}
