#include "rstream/link/fabric/traffic_class.h"

#include "rstream/link/fabric/address.h"

/* An entry is needed only from an offer until its trunk connects. */
static struct host_class {
	union address host;
	uint8_t value;
} classes[64];
static unsigned class_count;

static struct host_class *find(const union address *host)
{
	for (struct host_class *at = classes; at < classes + ARRAY_LENGTH(classes); at++)
		if (address_same_host(&at->host, host))
			return at;
	return NULL;
}

void traffic_class_set(const struct tuple *anchor, uint8_t value)
{
	union address host = address_from(&anchor->peer, anchor->scope, 0);
	struct host_class *entry = find(&host);

	if (!entry && value)
		entry = &classes[class_count++ % ARRAY_LENGTH(classes)];
	if (entry)
		*entry = (struct host_class){ host, value };
}

uint8_t traffic_class_of(const struct sockaddr *peer)
{
	union address host;
	bool is_ip = address_parse(&host, peer, peer->sa_family == AF_INET ? sizeof host.v4 : sizeof host.v6);
	const struct host_class *entry = is_ip ? find(&host) : NULL;

	return entry ? entry->value : 0;
}
