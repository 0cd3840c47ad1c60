/*
 * Where a stream's bytes lie in one of the carrier's rings. On a plain trunk, one bulk stream in each direction keeps
 * them there and saves a copy. Its own buffer has a gap for each extent, so moving one out never needs memory.
 */
#pragma once

#include "rstream/protocol/frame.h"

enum { MOST_EXTENTS = 512 };

struct extent {
	uint64_t offset, at; /* in the stream, and in the carrier */
	size_t length;
};

/* Oldest first. Zeroed, it is empty. */
struct extents {
	uint32_t first, end;
	struct extent list[MOST_EXTENTS];
};

/* One direction of a stream: its buffer, the offset at which that begins, and the first byte that is still needed. */
struct stream_bytes {
	struct byte_ring buffer;
	uint64_t origin, needed;
};

static inline uint32_t extents_count(const struct extents *extents)
{
	return extents->end - extents->first;
}

static inline void extents_clear(struct extents *extents)
{
	extents->first = extents->end;
}

static inline void extents_add(struct extents *extents, struct extent extent)
{
	extents->list[extents->end++ % MOST_EXTENTS] = extent;
}

/* The carrier's first byte that must stay, or UINT64_MAX. */
static inline uint64_t extents_start(const struct extents *extents)
{
	return extents_count(extents) ? extents->list[extents->first % MOST_EXTENTS].at : UINT64_MAX;
}

/* Forgets those that are no longer needed, and moves those that begin before `keep_from` into the buffer. */
void extents_trim(struct extents *extents, struct byte_ring carrier, struct stream_bytes stream, uint64_t keep_from);
/* Where the byte at an offset lies, in the carrier or the buffer. *length is cut to what follows it there. */
uint8_t *extents_span(const struct extents *extents, struct byte_ring carrier, struct stream_bytes stream,
		      uint64_t offset, size_t *length);
