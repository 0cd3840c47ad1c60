#include "rstream/protocol/frame.h"

_Static_assert(sizeof(struct trunk_frame) == 12 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
	       "the struct is the wire format");

/* The header is copied out first, since the peer can still write to the ring. */
enum trunk_frame_status trunk_frame_parse(struct byte_ring ring, uint64_t offset, uint64_t available,
					  struct trunk_frame *frame)
{
	size_t at = offset & (ring.size - 1), first = ring.size - at;

	if (available < sizeof *frame)
		return FRAME_PARTIAL;
	if (likely(first >= sizeof *frame)) {
		memcpy(frame, ring.bytes + at, sizeof *frame);
	} else {
		memcpy(frame, ring.bytes + at, first);
		memcpy((uint8_t *)frame + first, ring.bytes, sizeof *frame - first);
	}
	if (frame->length > FRAME_LONGEST || frame->flags & ~(FRAME_MORE | FRAME_FROZEN))
		return FRAME_BAD;
	return available - sizeof *frame < frame->length ? FRAME_PARTIAL : FRAME_WHOLE;
}

bool trunk_frame_admit(const struct trunk_frame *frame, uint32_t window, uint64_t unread, uint64_t written,
		       uint64_t *acked)
{
	uint32_t credit = frame->consumed - (uint32_t)*acked;

	if (unread + frame->length > window || credit > written - *acked)
		return false;
	*acked += credit;
	return true;
}
