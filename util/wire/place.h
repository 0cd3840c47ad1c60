/* The local addresses that can serve an fi_getinfo query. */
#pragma once

#include "util/wire/transport.h"

enum { PLACE_LIMIT = 32 };

struct local_place {
	union inet_address source, destination; /* the destination may have no family */
	char fabric[FI_NAME_MAX], domain[FI_NAME_MAX];
};

struct places {
	struct local_place list[PLACE_LIMIT];
	unsigned count;
};

/* For transports over IP: a fabric is a network and a domain is an interface. Loopback comes last. */
int places_on_interfaces(const struct query *query, struct places *places);
/* The address to give peers for a socket that is bound to `address`, which may be the wildcard. */
union inet_address place_reachable(const union inet_address *address);
/* Asks the routing table, without sending anything. Either result may be NULL. */
int place_route(const union inet_address *destination, union inet_address *source, int *mtu);
