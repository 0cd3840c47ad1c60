#include "rstream/link/fabric/port.h"

#include <pthread.h>
#include <string.h>

#include "rstream/link/fabric/opener.h"

struct ports all_ports;

/* Providers make libc calls that are cancellation points, and a thread must not end inside one. */
static void keep_from_cancellation(struct port *port)
{
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &port->cancellation);
}

void port_enter(struct port *port)
{
	lock(&port->lock);
	keep_from_cancellation(port);
}

bool port_try_enter(struct port *port)
{
	bool entered = lock_try(&port->lock);

	if (entered)
		keep_from_cancellation(port);
	return entered;
}

void port_leave(struct port *port)
{
	pthread_setcancelstate(port->cancellation, NULL);
	unlock(&port->lock);
}

static struct port *get_closed(const struct library *library)
{
	for_each_port(port)
		if (!port->domain)
			return port;

	struct port *added = library->calloc(1, sizeof *added);

	if (added) {
		added->lock.rank = RANK_FABRIC;
		added->next = all_ports.first;
		all_ports.first = added;
	}
	return added;
}

static void free_domain(struct domain *domain)
{
	domain_close(domain);
	domain->library.free(domain);
}

enum reason port_open(const struct transport *transport, const union address *local, int wait_set, bool is_further,
		      struct port **opened)
{
	struct domain *domain;
	enum reason why = opener_create(&domain, transport, local, wait_set);

	if (why)
		return why;

	struct port *port = get_closed(&domain->library);

	if (!port) {
		free_domain(domain);
		return REASON_MEMORY;
	}
	domain->trailing_send |= CHECKED_BUILD && settings.test_iwarp;
	port->transport = *transport;
	port->local = *local;
	port->is_further = is_further;
	port_enter(port);
	port->domain = domain;
	all_ports.open++;
	port_leave(port);
	*opened = port;
	return REASON_NONE;
}

void port_close(struct port *port)
{
	check_held(&port->lock);
	free_domain(port->domain);
	port->domain = NULL;
	all_ports.open--;
}

static bool serves(struct port *port, const struct transport *transport, const union address *local)
{
	if (!port->domain || memcmp(&port->transport, transport, sizeof *transport) != 0 ||
	    !address_same_host(&port->local, local))
		return false;
	port_enter(port);

	bool works = !port->domain->broken;

	port_leave(port);
	return works;
}

struct port *port_find(const struct transport *transport, const union address *local, unsigned *count)
{
	struct port *found = NULL;

	*count = 0;
	for_each_port(port) {
		if (!serves(port, transport, local))
			continue;
		++*count;
		if (port->is_further ? !port->is_used : !found)
			found = port;
	}
	return found;
}

void ports_forget(void)
{
	/* Never used again, but a leak checker must still find them. */
	static struct port *volatile inherited;

	for (struct port *port; (port = all_ports.first); inherited = port) {
		all_ports.first = port->next;
		port->next = inherited;
	}
	all_ports.open = 0;
}
