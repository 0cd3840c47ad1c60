/* A session joins a flow to a port, a timer and a channel. */
#pragma once

#include "rxd/port.h"

void session_init_all(struct rxd_network *network);
int session_connect(struct transport_network *network, const union inet_address *local, struct transport_listener *home,
		    const union inet_address *peer, struct transport_channel **channel);
/* A datagram has come. `source` is NULL if the port cannot tell. */
void session_receive(struct rxd_port *port, const union inet_address *source, const uint8_t *bytes, size_t length,
		     uint64_t now);
/* The network has sent back the start of one of our packets: nothing listens where it went. */
void session_bounced(struct rxd_port *port, const uint8_t *bytes, size_t length);
/* Gives closed sessions a short while to deliver their last packets, then frees all that are left. */
void session_close_all(struct transport_network *base);
