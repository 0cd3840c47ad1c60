/* A port is one source of datagrams that many sessions share: a UDP socket, or another provider's endpoint. */
#pragma once

#include "rxd/segment.h"
#include "rxd/settings.h"
#include "util/table.h"
#include "util/transport.h"

enum {
	SEND_BATCH = 128, /* the most packets in one call of `send` */
	OFFLOAD_BYTES = 65487, /* the most that the kernel takes as one, over either IP version */
};

struct rxd_network {
	struct network network;
	struct rxd_settings settings;
	struct segment_pools pools;
	struct list ports;
	struct table by_identifier, by_peer_identifier; /* sessions */
	struct list unconfirmed, closing; /* the sessions that have no channel: not yet, and no longer */
	struct udp_buffers *buffers;
};

/* How a port reaches one peer. */
struct route {
	union address peer;
	fi_addr_t handle;
	size_t packet_size;
};

struct port;

struct port_ops {
	/* Completes a route that has its peer. May refine `local`; without it, the route is for one short packet. */
	int (*open_route)(struct port *port, struct route *route, union address *local);
	void (*close_route)(struct port *port, struct route *route);
	/* What cannot be sent is lost. It may lower the route's packet size. */
	void (*send)(struct port *port, struct route *route, const struct iovec *packets, unsigned count);
	void (*close)(struct port *port);
};

struct port {
	const struct port_ops *ops;
	struct rxd_network *network;
	union address local;
	size_t capacity; /* what may be sent to it at once, in the units of packet_cost */
	/* The rest belongs to port.c. */
	struct list link;
	union address asked; /* the address that it was opened with */
	bool for_calls; /* any caller that does not care about its port number may use it */
	unsigned users;
	struct task retire;
	struct listener listener;
	bool bound, listening;
};

static inline struct rxd_network *rxd_network_of(struct network *network)
{
	return owner_of(network, struct rxd_network, network);
}

int port_bind(struct network *network, const union address *local, struct listener **listener);
/* The port to call from; the caller is one of its users. */
int port_for_call(struct rxd_network *network, const union address *local, struct listener *home, struct port **port);
void port_release(struct port *port);
/* The largest UDP payload toward `peer`. May refine `local`. */
size_t port_path_size(const union address *peer, union address *local);

int udp_port_open(struct rxd_network *network, const union address *local, struct port **result);
int carrier_port_open(struct rxd_network *network, const union address *local, struct port **result);
int carrier_find_places(const char *carrier, const struct query *query, struct places *places);
