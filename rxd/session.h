/* A session joins a flow to a port, a timer and a channel. */
#pragma once

#include "rxd/port.h"

void session_init_all(struct rxd_network *network);
int session_connect(struct network *network, const union address *local, struct listener *home,
		    const union address *peer, struct channel **channel);
/* A datagram has come. `source` is NULL if the port cannot tell. */
void session_receive(struct port *port, const union address *source, const uint8_t *bytes, size_t length, uint64_t now);
/* The network has sent back the start of one of our packets: nothing listens where it went. */
void session_bounced(struct port *port, const uint8_t *bytes, size_t length);
/* Gives closed sessions a short while to deliver their last packets, then frees all that are left. */
void session_close_all(struct network *base);
