/* Network namespaces for the C tests. */
#pragma once

#include "tests/lib/lib.h"

/* Moves to a network of its own, so that thousands of connections use up nobody's ports. False if that is refused. */
bool isolate_network(void);
void set_loopback(bool up);

enum host { SERVER, CLIENT };

#define SERVER_ADDRESS "192.0.2.1"

/* Joins two new hosts by a veth pair named "wire". It needs the rights that `unshare -Ur` gives, and the process never
 * returns to the network that it was in. */
void hosts_make(void);
void host_enter(enum host host);
/* Enters the host, and runs a shell command that must succeed. */
void run_on(enum host host, const char *format, ...) __attribute__((format(printf, 2, 3)));
