#include "rstream/link/trunk/extents.h"

#include "rstream/link/link.h"

static const struct extent *nth(const struct extents *extents, uint32_t index)
{
	return &extents->list[(extents->first + index) % MOST_EXTENTS];
}

void extents_trim(struct extents *extents, struct byte_ring carrier, struct stream_bytes stream, uint64_t keep_from)
{
	for (; extents_count(extents); extents->first++) {
		const struct extent *oldest = nth(extents, 0);
		uint64_t from = most(oldest->offset, stream.needed), end = oldest->offset + oldest->length;

		if (from >= end)
			continue;
		if (oldest->at >= keep_from)
			return;
		ring_copy(stream.buffer, from - stream.origin, carrier, oldest->at + (from - oldest->offset),
			  end - from);
	}
}

/* The first that ends after the offset, or NULL. */
static const struct extent *find(const struct extents *extents, uint64_t offset)
{
	uint32_t low = 0, high = extents_count(extents);

	while (low < high) {
		uint32_t middle = (low + high) / 2;

		if (nth(extents, middle)->offset + nth(extents, middle)->length <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low < extents_count(extents) ? nth(extents, low) : NULL;
}

uint8_t *extents_span(const struct extents *extents, struct byte_ring carrier, struct stream_bytes stream,
		      uint64_t offset, size_t *length)
{
	const struct extent *next = find(extents, offset);

	if (next && next->offset <= offset) {
		*length = least(*length, next->offset + next->length - offset);
		return link_span(carrier.bytes, carrier.size, next->at + (offset - next->offset), length);
	}
	if (next)
		*length = least(*length, next->offset - offset);
	return link_span(stream.buffer.bytes, stream.buffer.size, offset - stream.origin, length);
}
