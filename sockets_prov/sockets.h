/* fabsock_sockets: a channel is a TCP connection, and a mailbox is a UDP socket. */
#pragma once

#include "util/wire/transport.h"

enum { STAGING_SIZE = 65536 };

struct sockets_network {
	struct transport_network network;
	bool prefers_bbr; /* the host does, and tcp_put_off_pacing has chosen otherwise */
	uint8_t staging[STAGING_SIZE]; /* every read passes through here, unless it can go straight into place */
};

static inline struct sockets_network *sockets_network_of(struct transport_network *network)
{
	return owner_of(network, struct sockets_network, network);
}

int tcp_bind(struct transport_network *network, const union inet_address *local, struct transport_listener **result);
int tcp_connect(struct transport_network *network, const union inet_address *local, struct transport_listener *home,
		const union inet_address *peer, struct transport_channel **result);
/* For a socket that is about to connect or to listen. */
void tcp_put_off_pacing(struct transport_network *network, int fd);
/* Makes a channel of a socket, or closes the socket and returns NULL. */
struct transport_channel *tcp_adopt(struct transport_network *network, int fd, const union inet_address *peer);
int udp_open_mailbox(struct transport_network *network, const union inet_address *local,
		     struct transport_mailbox **result);
