#include "rstream/link/fabric/address.h"

#include <string.h>

static bool is_v4(const union address *address)
{
	return address->any.sa_family == AF_INET;
}

union address address_from(const struct in6_addr *host, uint32_t scope, uint16_t port)
{
	union address address = { .v6 = { .sin6_family = AF_INET6 } };

	if (IN6_IS_ADDR_V4MAPPED(host)) {
		address.v4.sin_family = AF_INET;
		address.v4.sin_addr.s_addr = host->s6_addr32[3];
	} else {
		address.v6.sin6_addr = *host;
		address.v6.sin6_scope_id = IN6_IS_ADDR_LINKLOCAL(host) ? scope : 0;
	}
	address_set_port(&address, port);
	return address;
}

bool address_parse(union address *address, const void *bytes, size_t length)
{
	memset(address, 0, sizeof *address);
	if (!bytes)
		return false;
	memcpy(address, bytes, least(length, sizeof *address));
	return (is_v4(address) || address->any.sa_family == AF_INET6) && length >= address_length(address);
}

size_t address_length(const union address *address)
{
	return is_v4(address) ? sizeof address->v4 : sizeof address->v6;
}

uint16_t address_port(const union address *address)
{
	return ntohs(is_v4(address) ? address->v4.sin_port : address->v6.sin6_port);
}

void address_set_port(union address *address, uint16_t port)
{
	*(is_v4(address) ? &address->v4.sin_port : &address->v6.sin6_port) = htons(port);
}

bool address_same_host(const union address *a, const union address *b)
{
	if (a->any.sa_family != b->any.sa_family)
		return false;
	if (is_v4(a))
		return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
	return IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr) &&
	       (!IN6_IS_ADDR_LINKLOCAL(&a->v6.sin6_addr) || a->v6.sin6_scope_id == b->v6.sin6_scope_id);
}

bool address_is_loopback(const union address *address)
{
	if (is_v4(address))
		return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}
