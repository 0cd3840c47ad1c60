/* A TCP connection's name, as one of its ends sees it. */
#pragma once

#include <netinet/in.h>
#include <stdint.h>

struct tuple {
	struct in6_addr local, peer; /* IPv4 addresses are mapped */
	uint16_t local_port, peer_port; /* in host order */
	uint32_t scope; /* the interface of a link-local address; it means nothing to the peer */
};
