/* A packet that a flow keeps: sent and not acknowledged, or received and not handed over. */
#pragma once

#include "rxd/packet.h"
#include "util/base/list.h"
#include "util/base/pool.h"

enum { SEGMENT_CLASSES = 3 };

struct segment {
	struct list link;
	struct list due; /* linked while it waits to be sent */
	uint64_t sent_at;
	uint32_t sequence, stamp, first_stamp;
	uint32_t length; /* of the body; a finish has none */
	uint8_t flags;
	bool sent, in_flight, selected; /* the last: acknowledged ahead of its turn */
	uint8_t bytes[]; /* header and body */
};

struct segment_pools {
	struct buffer_pool classes[SEGMENT_CLASSES];
};

void segment_pools_init(struct segment_pools *pools);
void segment_pools_drain(struct segment_pools *pools);
struct segment *segment_create(struct segment_pools *pools, uint32_t sequence, size_t length);
/* Also takes it off its lists. */
void segment_destroy(struct segment_pools *pools, struct segment *segment);
void segment_destroy_all(struct segment_pools *pools, struct list *segments);

static inline struct segment *segment_of(struct list *link)
{
	return owner_of(link, struct segment, link);
}

static inline uint8_t *segment_body(struct segment *segment)
{
	return segment->bytes + PACKET_HEADER_SIZE;
}

static inline size_t segment_size(const struct segment *segment)
{
	return PACKET_HEADER_SIZE + segment->length;
}
