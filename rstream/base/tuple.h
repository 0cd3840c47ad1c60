/* A TCP connection's name, as one of its ends sees it. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

struct tuple {
	struct in6_addr local, peer; /* IPv4 addresses are mapped */
	uint16_t local_port, peer_port; /* in host order */
	uint32_t scope; /* the interface of a link-local address; it means nothing to the peer */
};

static inline struct in6_addr tuple_map(in_addr_t ipv4)
{
	return (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(0xffff), ipv4 } };
}

static inline bool tuple_equals(const struct tuple *one, const struct tuple *other)
{
	return one->local_port == other->local_port && one->peer_port == other->peer_port &&
	       IN6_ARE_ADDR_EQUAL(&one->local, &other->local) && IN6_ARE_ADDR_EQUAL(&one->peer, &other->peer);
}

static inline bool tuple_is_loopback(const struct tuple *tuple)
{
	const struct in6_addr *peer = &tuple->peer;

	return IN6_IS_ADDR_LOOPBACK(peer) || (IN6_IS_ADDR_V4MAPPED(peer) && peer->s6_addr[12] == 127);
}

/* Whether the peer is in this network namespace. */
static inline bool tuple_is_local(const struct tuple *tuple)
{
	return IN6_ARE_ADDR_EQUAL(&tuple->peer, &tuple->local) || tuple_is_loopback(tuple);
}
