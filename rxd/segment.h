/* A packet that a flow keeps: sent and not acknowledged, or received and not handed over. */
#pragma once

#include "rxd/packet.h"
#include "util/base/heap.h"
#include "util/base/list.h"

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

struct segment *segment_create(struct heap *heap, uint32_t sequence, size_t length);
/* Also takes it off its lists. */
void segment_destroy(struct heap *heap, struct segment *segment);
void segment_destroy_all(struct heap *heap, struct list *segments);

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
