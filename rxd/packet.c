#include "rxd/packet.h"

#include "util/base/bytes.h"

enum { PACKET_MARK = 0xfb };

void packet_encode(const struct packet *packet, uint8_t header[PACKET_HEADER_SIZE])
{
	header[0] = PACKET_MARK;
	header[1] = PACKET_VERSION;
	header[2] = packet->type;
	header[3] = packet->flags;
	store32(header + 4, packet->room);
	store64(header + 8, packet->identifier);
	store32(header + 16, packet->sequence);
	store32(header + 20, packet->ack);
	store32(header + 24, packet->stamp);
	store32(header + 28, packet->echo);
}

static bool body_fits(const struct packet *packet)
{
	switch (packet->type) {
	case PACKET_HELLO:
	case PACKET_WELCOME:
		return packet->length == GREETING_SIZE;
	case PACKET_DATA:
		return packet->length;
	case PACKET_ACK:
		return packet->length <= BITMAP_LIMIT;
	case PACKET_FINISH:
	case PACKET_RESET:
		return !packet->length;
	default:
		return false;
	}
}

bool packet_decode(struct packet *packet, const uint8_t *bytes, size_t length)
{
	if (length < PACKET_HEADER_SIZE || length > PACKET_SIZE_LIMIT || bytes[0] != PACKET_MARK ||
	    bytes[1] != PACKET_VERSION)
		return false;
	*packet = (struct packet){ .type = bytes[2],
				   .flags = bytes[3],
				   .room = load32(bytes + 4),
				   .identifier = load64(bytes + 8),
				   .sequence = load32(bytes + 16),
				   .ack = load32(bytes + 20),
				   .stamp = load32(bytes + 24),
				   .echo = load32(bytes + 28),
				   .body = bytes + PACKET_HEADER_SIZE,
				   .length = length - PACKET_HEADER_SIZE };
	return !(packet->flags & ~PACKET_ACK_NOW) && body_fits(packet);
}

void greeting_encode(const struct rxd_greeting *greeting, uint8_t body[GREETING_SIZE])
{
	store64(body, greeting->identifier);
	store32(body + 8, greeting->packet_size);
	store32(body + 12, greeting->window);
	address_encode(&greeting->name, body + 16);
}

bool greeting_decode(struct rxd_greeting *greeting, const struct packet *packet)
{
	greeting->identifier = load64(packet->body);
	greeting->packet_size = load32(packet->body + 8);
	greeting->window = load32(packet->body + 12);
	return greeting->identifier && greeting->packet_size >= PACKET_SIZE_MINIMUM && greeting->window &&
	       address_decode(&greeting->name, packet->body + 16);
}
