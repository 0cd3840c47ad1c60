/* fabsock_sockets: a channel is a TCP connection, and a mailbox is a UDP socket. */
#pragma once

#include "util/transport.h"

enum { STAGING_SIZE = 65536 };

struct sockets_network {
	struct network network;
	uint8_t staging[STAGING_SIZE]; /* every read passes through here, unless it can go straight into place */
};

static inline struct sockets_network *sockets_network_of(struct network *network)
{
	return owner_of(network, struct sockets_network, network);
}

int tcp_bind(struct network *network, const union address *local, struct listener **result);
int tcp_connect(struct network *network, const union address *local, struct listener *home, const union address *peer,
		struct channel **result);
/* Makes a channel of a socket, or closes the socket and returns NULL. */
struct channel *tcp_adopt(struct network *network, int fd, const union address *peer);
int udp_open_mailbox(struct network *network, const union address *local, struct mailbox **result);
