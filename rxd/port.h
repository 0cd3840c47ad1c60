/* A port is one source of datagrams that many sessions share: a UDP socket, or another provider's endpoint. */
#pragma once

#include "rxd/segment.h"
#include "rxd/settings.h"
#include "util/base/table.h"
#include "util/wire/transport.h"

enum {
	SEND_BATCH = 128, /* the most packets in one call of `send` */
	OFFLOAD_BYTES = 65487, /* the most that the kernel takes as one, over either IP version */
};

struct rxd_network {
	struct transport_network network;
	struct rxd_settings settings;
	struct heap heap;
	struct list ports;
	struct table by_identifier, by_peer_identifier; /* sessions */
	struct list unconfirmed, closing; /* the sessions that have no channel: not yet, and no longer */
	struct udp_buffers *buffers;
};

/* How a port reaches one peer. */
struct rxd_route {
	union inet_address peer;
	fi_addr_t handle;
	size_t packet_size;
};

struct rxd_port;

struct port_ops {
	/* Completes a route that has its peer. May refine `local`; without it, the route is for one short packet. */
	int (*open_route)(struct rxd_port *port, struct rxd_route *route, union inet_address *local);
	void (*close_route)(struct rxd_port *port, struct rxd_route *route);
	/* What cannot be sent is lost. It may lower the route's packet size. */
	void (*send)(struct rxd_port *port, struct rxd_route *route, const struct iovec *packets, unsigned count);
	void (*close)(struct rxd_port *port);
};

struct rxd_port {
	const struct port_ops *ops;
	struct rxd_network *network;
	union inet_address local;
	size_t capacity; /* what may be sent to it at once, in the units of packet_cost */
	/* The rest belongs to port.c. */
	struct list link;
	union inet_address asked; /* the address that it was opened with */
	bool for_calls; /* any caller that does not care about its port number may use it */
	unsigned users;
	struct task retire;
	struct transport_listener listener;
	bool bound, listening;
};

static inline struct rxd_network *rxd_network_of(struct transport_network *network)
{
	return owner_of(network, struct rxd_network, network);
}

int port_bind(struct transport_network *network, const union inet_address *local, struct transport_listener **listener);
/* The port to call from; the caller is one of its users. */
int port_for_call(struct rxd_network *network, const union inet_address *local, struct transport_listener *home,
		  struct rxd_port **port);
void port_release(struct rxd_port *port);
/* The largest UDP payload toward `peer`. May refine `local`. */
size_t port_path_size(const union inet_address *peer, union inet_address *local);

int udp_port_open(struct rxd_network *network, const union inet_address *local, struct rxd_port **result);
int carrier_port_open(struct rxd_network *network, const union inet_address *local, struct rxd_port **result);
int carrier_find_places(const char *carrier, const struct query *query, struct places *places);
