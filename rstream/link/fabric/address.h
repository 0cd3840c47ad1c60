/* IPv4 and IPv6 socket addresses. */
#pragma once

#include <netinet/in.h>

#include "rstream/base/common.h"

union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* From a tuple's form, in which IPv4 is mapped. */
union address address_from(const struct in6_addr *host, uint32_t scope, uint16_t port);
/* False if the bytes are not a whole IPv4 or IPv6 address. */
bool address_parse(union address *address, const void *bytes, size_t length);
size_t address_length(const union address *address);
uint16_t address_port(const union address *address);
void address_set_port(union address *address, uint16_t port);
bool address_same_host(const union address *a, const union address *b);
bool address_is_loopback(const union address *address);
