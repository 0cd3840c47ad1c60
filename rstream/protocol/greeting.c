#include "rstream/protocol/greeting.h"

#include <endian.h>
#include <errno.h>
#include <string.h>

#include "rstream/protocol/window.h"

#define MAGIC "rstm"

enum { FLAG_TRAILING_SEND = 1, FLAG_FREE_WRITES = 2, FLAG_ONE_WAY = 4, FLAG_RETURNING = 8, ALL_FLAGS = 15 };

struct __attribute__((packed)) wire_greeting {
	uint8_t magic[4];
	uint8_t version, flags, window_bits, receives;
	uint32_t tag;
	uint64_t ring_address, ring_key;
	uint8_t token[GREETING_TOKEN_SIZE];
};

_Static_assert(sizeof(struct wire_greeting) == GREETING_SIZE && GREETING_SIZE <= 55, "verbs carries 55 bytes");

void greeting_encode(const struct greeting *greeting, uint8_t bytes[GREETING_SIZE])
{
	struct wire_greeting wire = {
		.magic = MAGIC,
		.version = GREETING_VERSION,
		.flags = greeting->trailing_send * FLAG_TRAILING_SEND | greeting->free_writes * FLAG_FREE_WRITES |
			 greeting->one_way * FLAG_ONE_WAY | greeting->returning * FLAG_RETURNING,
		.window_bits = __builtin_ctz(greeting->window),
		.receives = greeting->receives,
		.tag = htobe32(greeting->tag),
		.ring_address = htobe64(greeting->ring_address),
		.ring_key = htobe64(greeting->ring_key),
	};

	memcpy(wire.token, greeting->token, sizeof wire.token);
	memcpy(bytes, &wire, sizeof wire);
}

static bool is_sound(const struct wire_greeting *wire)
{
	return !(wire->flags & ~ALL_FLAGS) && wire->window_bits < 32 && window_size_is_valid(1U << wire->window_bits) &&
	       wire->receives >= WINDOW_FEWEST_RECEIVES && wire->receives <= WINDOW_MOST_RECEIVES &&
	       be64toh(wire->ring_address) <= UINT64_MAX - (1U << wire->window_bits);
}

int greeting_decode(struct greeting *greeting, const uint8_t *bytes, size_t length)
{
	struct wire_greeting wire;

	if (length <= offsetof(struct wire_greeting, version) || memcmp(bytes, MAGIC, sizeof wire.magic) != 0)
		return -EPROTO;
	if (bytes[offsetof(struct wire_greeting, version)] != GREETING_VERSION)
		return -EPROTONOSUPPORT;
	if (length < sizeof wire)
		return -EPROTO;
	memcpy(&wire, bytes, sizeof wire);
	if (!is_sound(&wire))
		return -EPROTO;
	*greeting = (struct greeting){
		.trailing_send = wire.flags & FLAG_TRAILING_SEND,
		.free_writes = wire.flags & FLAG_FREE_WRITES,
		.one_way = wire.flags & FLAG_ONE_WAY,
		.returning = wire.flags & FLAG_RETURNING,
		.receives = wire.receives,
		.window = 1U << wire.window_bits,
		.tag = be32toh(wire.tag),
		.ring_address = be64toh(wire.ring_address),
		.ring_key = be64toh(wire.ring_key),
	};
	memcpy(greeting->token, wire.token, sizeof wire.token);
	return 0;
}

bool greeting_has_token(const struct greeting *greeting, const uint8_t token[GREETING_TOKEN_SIZE])
{
	volatile uint8_t difference = 0;

	for (size_t i = 0; i < GREETING_TOKEN_SIZE; i++)
		difference |= greeting->token[i] ^ token[i];
	return !difference;
}
