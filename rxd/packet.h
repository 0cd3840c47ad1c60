/* The datagrams of fabsock_rxd (docs/formats/rxd-packets.md). */
#pragma once

#include "util/base/address.h"

#include <stddef.h>

enum {
	PACKET_VERSION = 1,
	PACKET_HEADER_SIZE = 32,
	GREETING_SIZE = 16 + ADDRESS_WIRE_SIZE,
	PACKET_SIZE_MINIMUM = 256,
	PACKET_SIZE_LIMIT = 16352, /* four of them fit one offloaded send */
	WINDOW_LIMIT = 4096, /* packets */
	BITMAP_LIMIT = WINDOW_LIMIT / 8,
};

enum packet_type { PACKET_HELLO = 1, PACKET_WELCOME, PACKET_DATA, PACKET_FINISH, PACKET_ACK, PACKET_RESET };
enum { PACKET_ACK_NOW = 1 };

struct packet {
	uint8_t type, flags;
	uint32_t room; /* what the sender can still hold, in the units of packet_cost */
	uint64_t identifier; /* the receiver's name for the flow; in a reset, the sender's */
	uint32_t sequence;
	uint32_t ack; /* the first packet that is missing */
	uint32_t stamp; /* counts every transmission, repeated or not */
	uint32_t echo; /* the latest stamp received */
	const uint8_t *body;
	size_t length;
};

/* The body of a hello or a welcome. */
struct rxd_greeting {
	uint64_t identifier;
	uint32_t packet_size, window;
	union inet_address name; /* for carriers that do not tell who sent a datagram */
};

void packet_encode(const struct packet *packet, uint8_t header[PACKET_HEADER_SIZE]);
/* The body stays in `bytes`. */
bool packet_decode(struct packet *packet, const uint8_t *bytes, size_t length);
void greeting_encode(const struct rxd_greeting *greeting, uint8_t body[GREETING_SIZE]);
bool greeting_decode(struct rxd_greeting *greeting, const struct packet *packet);

/* About what a packet takes of a socket's receive buffer. */
static inline size_t packet_cost(size_t body_length)
{
	return body_length + 768;
}

/* Sequence numbers and stamps wrap. */
static inline bool comes_before(uint32_t one, uint32_t other)
{
	return (int32_t)(one - other) < 0;
}
