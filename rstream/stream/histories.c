#include "rstream/stream/histories.h"

#include <string.h>

#include "rstream/base/lock.h"

enum { SERVICES = 32 };

static struct lock table_lock = LOCK_OF(RANK_HISTORIES);
static struct service {
	struct in6_addr address;
	uint16_t port;
	bool connector;
	struct history history;
} services[SERVICES];

struct history *histories_lock(const struct tuple *tuple, bool connector)
{
	const struct in6_addr *address = connector ? &tuple->peer : &tuple->local;
	uint16_t port = connector ? tuple->peer_port : tuple->local_port;
	struct service *oldest = services;

	lock(&table_lock);
	for (struct service *service = services; service < services + SERVICES; service++) {
		if (service->port == port && service->connector == connector &&
		    IN6_ARE_ADDR_EQUAL(&service->address, address))
			return &service->history;
		if (service->history.heard_at < oldest->history.heard_at)
			oldest = service;
	}
	*oldest = (struct service){ *address, port, connector, { 0 } };
	return &oldest->history;
}

void histories_unlock(void)
{
	unlock(&table_lock);
}

void histories_forget(void)
{
	table_lock = (struct lock)LOCK_OF(RANK_HISTORIES);
	memset(services, 0, sizeof services);
}
