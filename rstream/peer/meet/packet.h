/* What a connection's packets show of its SYN and its addresses. No I/O. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

/* Room for a link's header, and the longest IP and TCP headers. */
enum { PACKET_HEADERS_SIZE = 192 };

/* What NAT keeps of a SYN, and a proxy does not. */
struct syn_marks {
	uint32_t sequence;
	uint32_t label; /* IPv4's id, or IPv6's flow label */
};

/* Where a write lay in its connection. */
struct packet_place {
	uint64_t bytes_before;
	uint32_t segments_before; /* with the SYN */
	uint32_t length;
};

/* Both take a packet's beginning, after any link's header. They are false when it holds no secret. */
bool packet_read_syn(const uint8_t *bytes, size_t length, struct syn_marks *marks);
/* Works back from a packet of the connecting end that carries exactly that write. */
bool packet_read_write(const uint8_t *bytes, size_t length, const struct packet_place *place, struct syn_marks *marks);
/* The addresses and ports of a packet that carries exactly so many bytes. The scope stays as it is. */
bool packet_read_tuple(const uint8_t *bytes, size_t length, size_t written, struct tuple *tuple);
