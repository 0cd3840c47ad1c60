#include "util/base/address.h"

#include "util/base/list.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <string.h>

enum { WIRE_IPV4 = 4, WIRE_IPV6 = 6, WIRE_FOREIGN = 255, WIRE_BODY = 4 };

socklen_t address_length(const union inet_address *address)
{
	switch (address->any.sa_family) {
	case AF_INET:
		return sizeof(address->v4);
	case AF_INET6:
		return sizeof(address->v6);
	case AF_FOREIGN:
		return sizeof(address->foreign);
	default:
		return 0;
	}
}

bool address_import(union inet_address *address, const void *bytes, size_t limit)
{
	memset(address, 0, sizeof(*address));
	if (!bytes || limit < sizeof(sa_family_t))
		return false;
	memcpy(address, bytes, sizeof(sa_family_t));
	if (!address_length(address) || address_length(address) > limit) {
		address->any.sa_family = AF_UNSPEC;
		return false;
	}
	memcpy(address, bytes, address_length(address));
	if (address->any.sa_family == AF_INET)
		memset(address->v4.sin_zero, 0, sizeof(address->v4.sin_zero));
	else if (address->any.sa_family == AF_INET6)
		address->v6.sin6_flowinfo = 0;
	return address->any.sa_family != AF_FOREIGN || address->foreign.length <= FOREIGN_LIMIT;
}

bool address_wrap(union inet_address *address, const void *name, size_t length)
{
	memset(address, 0, sizeof(*address));
	if (!name || length > FOREIGN_LIMIT)
		return false;
	address->foreign.family = AF_FOREIGN;
	address->foreign.length = length;
	memcpy(address->foreign.bytes, name, length);
	return true;
}

int address_export(const union inet_address *address, void *bytes, size_t *length)
{
	size_t room = *length;

	if (!address_length(address))
		return -FI_EADDRNOTAVAIL;
	*length = address_length(address);
	if (room)
		memcpy(bytes, address, smaller(room, *length));
	return room < *length ? -FI_ETOOSMALL : 0;
}

bool address_equal(const union inet_address *a, const union inet_address *b)
{
	return !memcmp(&a->foreign, &b->foreign, sizeof(a->foreign));
}

bool address_same_host(const union inet_address *a, const union inet_address *b)
{
	union inet_address moved = *a;

	address_set_port(&moved, address_port(b));
	return address_equal(&moved, b);
}

uint64_t address_hash(const union inet_address *address)
{
	uint64_t words[sizeof(*address) / sizeof(uint64_t)], hash = 0;

	memcpy(words, address, sizeof(words));
	for (size_t i = 0; i < sizeof(words) / sizeof(*words); i++)
		hash = ((hash << 23 | hash >> 41) ^ words[i]) * 0x9e3779b97f4a7c15ULL;
	return hash;
}

bool address_is_wildcard(const union inet_address *address)
{
	if (address->any.sa_family == AF_INET)
		return address->v4.sin_addr.s_addr == INADDR_ANY;
	return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

static bool has_port(const union inet_address *address)
{
	return address->any.sa_family == AF_INET || address->any.sa_family == AF_INET6;
}

/* Both families keep the port in the same place. */
uint16_t address_port(const union inet_address *address)
{
	return has_port(address) ? ntohs(address->v4.sin_port) : 0;
}

void address_set_port(union inet_address *address, uint16_t port)
{
	if (has_port(address))
		address->v4.sin_port = htons(port);
}

void address_print(const union inet_address *address, char text[ADDRESS_TEXT_SIZE])
{
	char host[INET6_ADDRSTRLEN];

	if (address->any.sa_family == AF_INET) {
		inet_ntop(AF_INET, &address->v4.sin_addr, host, sizeof(host));
		snprintf(text, ADDRESS_TEXT_SIZE, "fi_sockaddr_in://%s:%u", host, address_port(address));
	} else if (address->any.sa_family == AF_INET6) {
		inet_ntop(AF_INET6, &address->v6.sin6_addr, host, sizeof(host));
		snprintf(text, ADDRESS_TEXT_SIZE, "fi_sockaddr_in6://[%s]:%u", host, address_port(address));
	} else {
		char *end = stpcpy(text, "fabsock://");

		for (unsigned i = 0; i < address->foreign.length && i < FOREIGN_LIMIT; i++)
			end += snprintf(end, 3, "%02x", address->foreign.bytes[i]);
	}
}

int address_resolve(union inet_address *address, const char *node, const char *service, int family, int ai_flags)
{
	struct addrinfo hints = { .ai_family = family, .ai_socktype = SOCK_STREAM, .ai_flags = ai_flags };
	struct addrinfo *found, *best;
	bool valid;

	if (getaddrinfo(node, service ? service : "0", &hints, &found))
		return -FI_ENODATA;
	/* IPv4 wins, so that two ends that resolve one name agree. */
	for (best = found; best && best->ai_family != AF_INET;)
		best = best->ai_next;
	if (!best)
		best = found;
	valid = best && address_import(address, best->ai_addr, best->ai_addrlen);
	freeaddrinfo(found);
	return valid ? 0 : -FI_ENODATA;
}

int address_of_socket(union inet_address *address, int fd)
{
	union inet_address found;
	socklen_t length = sizeof(found);

	if (getsockname(fd, &found.any, &length))
		return -errno;
	return address_import(address, &found, length) ? 0 : -FI_EINVAL;
}

void address_encode(const union inet_address *address, uint8_t wire[ADDRESS_WIRE_SIZE])
{
	memset(wire, 0, ADDRESS_WIRE_SIZE);
	wire[2] = address_port(address) >> 8;
	wire[3] = address_port(address) & 0xff;
	if (address->any.sa_family == AF_INET) {
		wire[0] = WIRE_IPV4;
		memcpy(wire + WIRE_BODY, &address->v4.sin_addr, sizeof(struct in_addr));
	} else if (address->any.sa_family == AF_INET6) {
		wire[0] = WIRE_IPV6;
		memcpy(wire + WIRE_BODY, &address->v6.sin6_addr, sizeof(struct in6_addr));
	} else {
		wire[0] = WIRE_FOREIGN;
		wire[1] = address->foreign.length;
		memcpy(wire + WIRE_BODY, address->foreign.bytes, FOREIGN_LIMIT);
	}
}

bool address_decode(union inet_address *address, const uint8_t wire[ADDRESS_WIRE_SIZE])
{
	memset(address, 0, sizeof(*address));
	if (wire[0] == WIRE_IPV4) {
		address->v4.sin_family = AF_INET;
		memcpy(&address->v4.sin_addr, wire + WIRE_BODY, sizeof(struct in_addr));
	} else if (wire[0] == WIRE_IPV6) {
		address->v6.sin6_family = AF_INET6;
		memcpy(&address->v6.sin6_addr, wire + WIRE_BODY, sizeof(struct in6_addr));
	} else {
		return wire[0] == WIRE_FOREIGN && address_wrap(address, wire + WIRE_BODY, wire[1]);
	}
	address_set_port(address, wire[2] << 8 | wire[3]);
	return true;
}
