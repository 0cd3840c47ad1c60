/*
 * The frames in which a trunk carries its streams, and each stream's own credit. docs/formats/trunk.md has the rules.
 * A ring is a power of two in size, and the byte at an offset lies at that offset modulo the size.
 */
#pragma once

#include <string.h>

#include "rstream/base/common.h"
#include "rstream/base/limits.h"
#include "util/payload_copy.h"

enum { FRAME_LONGEST = 16 << 10 };
enum {
	FRAME_MORE = 1, /* the stream's bytes since its last frame without this flag are not to be read yet */
	FRAME_FROZEN = 2, /* the writer has left the link, and its further bytes go another way */
};

/* As on the wire, little-endian. `length` bytes of the stream follow. */
struct trunk_frame {
	uint32_t tag; /* the receiver's name for the stream and its epoch */
	uint16_t length;
	uint16_t flags;
	uint32_t consumed; /* the low bits of how much of the other direction the sender's program has read */
};

struct byte_ring {
	uint8_t *bytes;
	size_t size;
};

enum trunk_frame_status { FRAME_PARTIAL, FRAME_WHOLE, FRAME_BAD };

/* Looks at the frame that begins at `offset`, of which `available` bytes have come. */
enum trunk_frame_status trunk_frame_parse(struct byte_ring ring, uint64_t offset, uint64_t available,
					  struct trunk_frame *frame);
/*
 * Whether the frame keeps to its stream's credit, given the bytes that are unread here and those that the peer has yet
 * to consume. If so it moves *acked.
 */
bool trunk_frame_admit(const struct trunk_frame *frame, uint32_t window, uint64_t unread, uint64_t written,
		       uint64_t *acked);

/* A handle's slot, and as much of its generation as fits. */
static inline uint32_t trunk_frame_tag(uint64_t handle)
{
	return handle % PEER_STREAMS + (uint32_t)(handle >> 32) * PEER_STREAMS;
}

/* Whether so many consumed bytes are worth a frame of their own. */
static inline bool trunk_frame_credit_is_due(uint32_t window, uint64_t uncredited)
{
	return uncredited >= window / 4;
}

static inline void ring_copy(struct byte_ring to, uint64_t to_offset, struct byte_ring from, uint64_t from_offset,
			     size_t length)
{
	while (length) {
		size_t to_at = to_offset & (to.size - 1), from_at = from_offset & (from.size - 1);
		size_t piece = least(length, least(to.size - to_at, from.size - from_at));

		payload_copy(to.bytes + to_at, from.bytes + from_at, piece);
		to_offset += piece;
		from_offset += piece;
		length -= piece;
	}
}

static inline void trunk_frame_put(struct byte_ring ring, uint64_t offset, struct trunk_frame frame)
{
	size_t at = offset & (ring.size - 1), first = ring.size - at;

	if (likely(first >= sizeof frame)) {
		memcpy(ring.bytes + at, &frame, sizeof frame);
		return;
	}
	memcpy(ring.bytes + at, &frame, first);
	memcpy(ring.bytes, (uint8_t *)&frame + first, sizeof frame - first);
}
