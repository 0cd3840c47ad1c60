/* Two hosts on one machine, as network namespaces with a veth pair, and what can go wrong between them. */
#pragma once

#include "tests/lib/lib.h"

enum host { SERVER, CLIENT };
/* The programs use these ports. Everything else is a side connection. */
enum { FIRST_SERVICE_PORT = 5000, SERVICE_PORTS = 1000 };

#define SERVER_ADDRESS "192.0.2.1"

/* It needs the rights of a namespace's root, as `unshare -Ur` gives. The process never returns to the network that it
 * was in. */
void network_make(void);
void network_enter(enum host host);

/* These apply to what arrives at the host, until network_mend. */
void network_lose(enum host host, unsigned one_in);
void network_drop_side(enum host host);
void network_reset_side(enum host host);
void network_mend(void);

/* Until network_relay, holds back the side connections' packets to this host. */
void network_intercept(enum host host);
/* For a while, delivers them with one bit changed in some, and then mends the network. Returns how many it changed. */
unsigned network_relay(uint64_t *dice, uint64_t time);
