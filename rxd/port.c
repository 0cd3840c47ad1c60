#include "rxd/port.h"

#include "util/wire/place.h"

#include <errno.h>

enum { IPV4_OVERHEAD = 20 + 8, IPV6_OVERHEAD = 40 + 8, SAFE_MTU = 1280 };

size_t port_path_size(const union inet_address *peer, union inet_address *local)
{
	union inet_address source;
	int mtu;

	if (place_route(peer, &source, &mtu)) {
		mtu = SAFE_MTU;
	} else if (local && address_is_wildcard(local)) {
		address_set_port(&source, address_port(local));
		*local = source;
	}
	return larger(mtu - (peer->any.sa_family == AF_INET ? IPV4_OVERHEAD : IPV6_OVERHEAD), PACKET_SIZE_MINIMUM);
}

static void retire(struct task *task)
{
	struct rxd_port *port = owner_of(task, struct rxd_port, retire);

	if (port->users)
		return;
	list_remove(&port->link);
	port->ops->close(port);
}

void port_release(struct rxd_port *port)
{
	if (!--port->users)
		task_schedule(port->network->network.loop, &port->retire);
}

static struct rxd_port *find_port(struct rxd_network *network, const union inet_address *local, bool calling)
{
	list_for_each(node, &network->ports) {
		struct rxd_port *port = owner_of(node, struct rxd_port, link);

		if (address_equal(&port->local, local) ||
		    (calling && port->for_calls && address_equal(&port->asked, local)))
			return port;
	}
	return NULL;
}

/* A port outlives its listener while connections use it, so a listener may find its address already open. */
static int take_port(struct rxd_network *network, const union inet_address *local, bool calling,
		     struct rxd_port **result)
{
	struct rxd_port *port = find_port(network, local, calling);

	if (!port) {
		int error = (*network->settings.carrier ? carrier_port_open : udp_port_open)(network, local, &port);

		if (error)
			return error;
		port->asked = *local;
		port->for_calls = calling;
		task_init(&port->retire, retire);
		list_append(&network->ports, &port->link);
	}
	if (!calling && port->bound)
		return -EADDRINUSE;
	port->users++;
	*result = port;
	return 0;
}

int port_for_call(struct rxd_network *network, const union inet_address *local, struct transport_listener *home,
		  struct rxd_port **port)
{
	if (!home)
		return take_port(network, local, true, port);
	*port = owner_of(home, struct rxd_port, listener);
	(*port)->users++;
	return 0;
}

static int start_listening(struct transport_listener *listener, int backlog)
{
	(void)backlog;
	owner_of(listener, struct rxd_port, listener)->listening = true;
	return 0;
}

static void close_listener(struct transport_listener *listener)
{
	struct rxd_port *port = owner_of(listener, struct rxd_port, listener);

	port->bound = port->listening = false;
	port_release(port);
}

int port_bind(struct transport_network *network, const union inet_address *local, struct transport_listener **listener)
{
	struct rxd_port *port;
	int error = take_port(rxd_network_of(network), local, false, &port);

	if (error)
		return error;
	port->bound = true;
	port->listener =
		(struct transport_listener){ .local = port->local, .listen = start_listening, .close = close_listener };
	*listener = &port->listener;
	return 0;
}
