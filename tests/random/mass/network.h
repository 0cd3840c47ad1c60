/* What can go wrong between two hosts. */
#pragma once

#include "tests/lib/namespaces.h"

/* The programs use these ports. Everything else is a side connection. */
enum { FIRST_SERVICE_PORT = 5000, SERVICE_PORTS = 1000 };

/* Makes the hosts, each with a firewall. */
void network_make(void);

/* These apply to what arrives at the host, until network_mend. */
void network_lose(enum host host, unsigned one_in);
void network_drop_side(enum host host);
void network_reset_side(enum host host);
void network_mend(void);

/* Until network_relay, holds back the side connections' packets to this host. */
void network_intercept(enum host host);
/* For a while, delivers them with one bit changed in some, and then mends the network. Returns how many it changed. */
unsigned network_relay(uint64_t *dice, uint64_t time);
