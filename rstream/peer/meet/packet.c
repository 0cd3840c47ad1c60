#include "rstream/peer/meet/packet.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>

enum { LONGEST_LINK_HEADER = 64, IPV4_HEADER = 20, IPV6_HEADER = 40, TCP_HEADER = 20, FLOW_LABEL = 0xfffff };

struct tcp_packet {
	struct syn_marks marks;
	struct tuple tuple; /* `local` is its source */
	bool counts; /* the label grows by one with each segment */
	uint8_t flags;
	size_t payload;
};

static uint32_t big_endian(const uint8_t *bytes, size_t size)
{
	uint32_t value = 0;

	for (size_t i = 0; i < size; i++)
		value = value << 8 | bytes[i];
	return value;
}

static bool read_segment(const uint8_t *ip, size_t length, struct tcp_packet *segment)
{
	size_t header, total;

	if (length < IPV4_HEADER + TCP_HEADER)
		return false;
	segment->counts = ip[0] >> 4 == 4;
	if (segment->counts && ip[9] == IPPROTO_TCP) {
		header = (size_t)(ip[0] & 15) * 4;
		total = big_endian(ip + 2, 2);
		segment->marks.label = big_endian(ip + 4, 2);
		segment->tuple.local = tuple_map(htonl(big_endian(ip + 12, 4)));
		segment->tuple.peer = tuple_map(htonl(big_endian(ip + 16, 4)));
	} else if (ip[0] >> 4 == 6 && ip[6] == IPPROTO_TCP) {
		header = IPV6_HEADER;
		total = header + big_endian(ip + 4, 2);
		segment->marks.label = big_endian(ip, 4) & FLOW_LABEL;
		memcpy(&segment->tuple.local, ip + 8, sizeof segment->tuple.local);
		memcpy(&segment->tuple.peer, ip + 24, sizeof segment->tuple.peer);
	} else {
		return false;
	}
	if (header < IPV4_HEADER || length < header + TCP_HEADER)
		return false;

	const uint8_t *tcp = ip + header;
	size_t headers = header + (size_t)(tcp[12] >> 4) * 4;

	segment->tuple.local_port = big_endian(tcp, 2);
	segment->tuple.peer_port = big_endian(tcp + 2, 2);
	segment->marks.sequence = big_endian(tcp + 4, 4);
	segment->flags = tcp[13];
	segment->payload = total - headers;
	return headers >= header + TCP_HEADER && total >= headers;
}

/* The kernel does not say how long the link's header is, so the segment is known by its flags and its length. */
static bool find_segment(const uint8_t *bytes, size_t length, uint8_t flags, size_t payload, struct tcp_packet *segment)
{
	for (size_t at = 0; at <= LONGEST_LINK_HEADER && at < length; at += 2)
		if (read_segment(bytes + at, length - at, segment) && (segment->flags & (TH_SYN | TH_ACK)) == flags &&
		    segment->payload == payload)
			return true;
	return false;
}

static bool holds_secret(const struct tcp_packet *segment)
{
	return segment->counts || segment->marks.label;
}

bool packet_read_syn(const uint8_t *bytes, size_t length, struct syn_marks *marks)
{
	struct tcp_packet segment;

	if (!find_segment(bytes, length, TH_SYN, 0, &segment) || !holds_secret(&segment))
		return false;
	*marks = segment.marks;
	return true;
}

bool packet_read_write(const uint8_t *bytes, size_t length, const struct packet_place *place, struct syn_marks *marks)
{
	struct tcp_packet segment;

	if (!find_segment(bytes, length, TH_ACK, place->length, &segment) || !holds_secret(&segment))
		return false;
	*marks = segment.marks;
	marks->sequence -= (uint32_t)place->bytes_before + 1;
	if (segment.counts)
		marks->label = (uint16_t)(marks->label - place->segments_before);
	return true;
}

bool packet_read_tuple(const uint8_t *bytes, size_t length, size_t written, struct tuple *tuple)
{
	struct tcp_packet segment = { .tuple.scope = tuple->scope };

	if (!find_segment(bytes, length, TH_ACK, written, &segment))
		return false;
	*tuple = segment.tuple;
	return true;
}
