/* The frames that both providers exchange (docs/formats/provider-frames.md). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	FRAME_VERSION = 1,
	FRAME_FIXED_SIZE = 32,
	FRAME_SEQUEL = 0x81, /* in place of the version */
	FRAME_SEQUEL_SIZE = 8,
	FRAME_TARGET_SIZE = 24,
	TARGET_LIMIT = 4,
	FRAME_HEADER_LIMIT = FRAME_FIXED_SIZE + TARGET_LIMIT * FRAME_TARGET_SIZE,
	CONNECTION_DATA_LIMIT = 256,
	INJECT_LIMIT = 256, /* a payload up to this size is copied behind its header */
	ATOMIC_SIZE_LIMIT = 16384,
	AWAITED_LIMIT = 1024, /* frames of one connection that may be waiting for a reply */
};

#define MESSAGE_SIZE_LIMIT ((uint64_t)(SIZE_MAX >> 2))
/* The tag of a frame that opens a connection. */
#define FRAME_MAGIC 0x6b636f73626166ULL

enum frame_type {
	FRAME_CONNECT,
	FRAME_JOIN,
	FRAME_ACCEPT,
	FRAME_REJECT,
	FRAME_MESSAGE,
	FRAME_TAGGED,
	FRAME_WRITE,
	FRAME_READ,
	FRAME_ATOMIC,
	FRAME_FETCH,
	FRAME_COMPARE,
	FRAME_REPLY,
	FRAME_TYPES
};

enum { FRAME_HAS_DATA = 1, FRAME_WANTS_REPLY = 2 };
enum frame_status { STATUS_DONE, STATUS_REFUSED, STATUS_NO_RECEIVER, STATUS_COUNT };

struct target {
	uint64_t address, length, key;
};

struct frame {
	uint8_t type, flags, target_count, context, datatype, op, status;
	uint64_t length; /* of the payload */
	uint64_t tag, data;
	struct target targets[TARGET_LIMIT];
};

/* Where the last write with data has ended. The next may continue it, and then needs only a short header. */
struct write_trail {
	uint64_t address, key;
	uint32_t upper_data;
	bool known;
};

/* Both ends call this for each write, in the order of the connection. */
void frame_leave_trail(struct write_trail *trail, const struct frame *frame);
bool frame_is_sequel(const struct write_trail *trail, const struct frame *frame);
size_t frame_encode_sequel(const struct frame *frame, uint8_t *header);
bool frame_decode_sequel(struct frame *frame, const uint8_t *header, const struct write_trail *trail);

/* Returns the size of the header. */
size_t frame_encode(const struct frame *frame, uint8_t *header);
/* From its first FRAME_SEQUEL_SIZE bytes, the size of the whole header; 0 if it cannot be one. */
size_t frame_header_size(const uint8_t *header);
/* Takes a whole header. Fails unless its fields agree with each other. */
bool frame_decode(struct frame *frame, const uint8_t *header);
/* The length of all targets together, or UINT64_MAX if that is too much. */
uint64_t frame_target_length(const struct frame *frame);
/* Whether the frame's own fields are consistent; a sender checks the same. */
bool frame_valid(const struct frame *frame);

static inline bool frame_is_atomic(unsigned type)
{
	return type == FRAME_ATOMIC || type == FRAME_FETCH || type == FRAME_COMPARE;
}

/* Whether its reply carries data. */
static inline bool frame_fetches(unsigned type)
{
	return type == FRAME_READ || type == FRAME_FETCH || type == FRAME_COMPARE;
}
