#include "util/wire/frame.h"

#include "util/base/address.h"
#include "util/base/bytes.h"
#include "util/wire/arithmetic.h"

size_t frame_encode(const struct frame *frame, uint8_t *header)
{
	uint8_t *end = header + FRAME_FIXED_SIZE;

	header[0] = FRAME_VERSION;
	header[1] = frame->type;
	header[2] = frame->flags;
	header[3] = frame->target_count;
	header[4] = frame->context;
	header[5] = frame->datatype;
	header[6] = frame->op;
	header[7] = frame->status;
	store64(header + 8, frame->length);
	store64(header + 16, frame->tag);
	store64(header + 24, frame->data);
	for (unsigned i = 0; i < frame->target_count; i++, end += FRAME_TARGET_SIZE) {
		store64(end, frame->targets[i].address);
		store64(end + 8, frame->targets[i].length);
		store64(end + 16, frame->targets[i].key);
	}
	return end - header;
}

static bool is_plain_write(const struct frame *frame)
{
	return frame->type == FRAME_WRITE && frame->flags == FRAME_HAS_DATA && frame->target_count == 1 &&
	       !frame->context;
}

void frame_leave_trail(struct write_trail *trail, const struct frame *frame)
{
	if (is_plain_write(frame))
		*trail = (struct write_trail){ frame->targets[0].address + frame->length, frame->targets[0].key,
					       frame->data >> 32, true };
}

bool frame_is_sequel(const struct write_trail *trail, const struct frame *frame)
{
	return trail->known && is_plain_write(frame) && frame->length <= UINT16_MAX &&
	       frame->targets[0].address == trail->address && frame->targets[0].key == trail->key &&
	       frame->data >> 32 == trail->upper_data;
}

size_t frame_encode_sequel(const struct frame *frame, uint8_t *header)
{
	store64(header, FRAME_SEQUEL | frame->length << 16 | frame->data << 32);
	return FRAME_SEQUEL_SIZE;
}

bool frame_decode_sequel(struct frame *frame, const uint8_t *header, const struct write_trail *trail)
{
	uint64_t word = load64(header);

	frame->type = FRAME_WRITE;
	frame->flags = FRAME_HAS_DATA;
	frame->target_count = 1;
	frame->context = frame->datatype = frame->op = frame->status = 0;
	frame->length = (uint16_t)(word >> 16);
	frame->tag = 0;
	frame->data = (uint64_t)trail->upper_data << 32 | word >> 32;
	frame->targets[0] = (struct target){ trail->address, frame->length, trail->key };
	return trail->known && !header[1];
}

size_t frame_header_size(const uint8_t *header)
{
	if (header[0] == FRAME_SEQUEL)
		return FRAME_SEQUEL_SIZE;
	if (header[0] != FRAME_VERSION || header[3] > TARGET_LIMIT)
		return 0;
	return FRAME_FIXED_SIZE + header[3] * FRAME_TARGET_SIZE;
}

uint64_t frame_target_length(const struct frame *frame)
{
	uint64_t total = 0;

	for (unsigned i = 0; i < frame->target_count; i++) {
		if (frame->targets[i].length > MESSAGE_SIZE_LIMIT - total)
			return UINT64_MAX;
		total += frame->targets[i].length;
	}
	return total;
}

static bool valid_atomic(const struct frame *frame)
{
	uint64_t length = frame_target_length(frame);

	if (!arithmetic_valid(frame->type, frame->datatype, frame->op) || length > ATOMIC_SIZE_LIMIT)
		return false;
	for (unsigned i = 0; i < frame->target_count; i++)
		if (frame->targets[i].length % arithmetic_size(frame->datatype))
			return false;
	return frame->length == length * arithmetic_operands(frame->op);
}

bool frame_valid(const struct frame *frame)
{
	if (frame->flags & ~(FRAME_HAS_DATA | FRAME_WANTS_REPLY) || frame->length > MESSAGE_SIZE_LIMIT)
		return false;
	if (frame_fetches(frame->type) && !(frame->flags & FRAME_WANTS_REPLY))
		return false;
	switch (frame->type) {
	case FRAME_CONNECT:
	case FRAME_ACCEPT:
	case FRAME_REJECT:
		return frame->tag == FRAME_MAGIC && !frame->flags && frame->length <= CONNECTION_DATA_LIMIT;
	case FRAME_JOIN:
		return frame->tag == FRAME_MAGIC && !frame->flags && frame->length == ADDRESS_WIRE_SIZE;
	case FRAME_MESSAGE:
	case FRAME_TAGGED:
		return !frame->target_count;
	case FRAME_WRITE:
		return frame->length == frame_target_length(frame);
	case FRAME_READ:
		return !frame->length && frame_target_length(frame) != UINT64_MAX;
	case FRAME_REPLY:
		return !frame->flags && frame->status < STATUS_COUNT &&
		       (frame->status == STATUS_DONE || !frame->length);
	default:
		return frame_is_atomic(frame->type) && valid_atomic(frame);
	}
}

bool frame_decode(struct frame *frame, const uint8_t *header)
{
	const uint8_t *target = header + FRAME_FIXED_SIZE;

	frame->type = header[1];
	frame->flags = header[2];
	frame->target_count = header[3];
	frame->context = header[4];
	frame->datatype = header[5];
	frame->op = header[6];
	frame->status = header[7];
	frame->length = load64(header + 8);
	frame->tag = load64(header + 16);
	frame->data = load64(header + 24);
	for (unsigned i = 0; i < frame->target_count; i++, target += FRAME_TARGET_SIZE)
		frame->targets[i] = (struct target){ load64(target), load64(target + 8), load64(target + 16) };
	return frame_valid(frame);
}
