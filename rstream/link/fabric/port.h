/*
 * A port is a transport, opened for one local address: a libfabric domain, and the lock that lets one thread at a time
 * use it. The first of each kind takes any number of links. A further one takes a single link, and closes with it.
 *
 * Only the service thread opens and closes ports. A port's memory stays in the list for good, so any thread may walk
 * that, enter a port, and then see whether it has a domain.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/base/settings.h"
#include "rstream/link/fabric/domain.h"

struct port {
	struct port *_Atomic next;
	struct lock lock;
	int cancellation; /* the state that the lock's holder had */
	_Atomic bool is_used; /* it has links, though they may be closed */

	/* Under the lock. */
	struct domain *domain; /* NULL while it is closed */
	struct fabric_link *closed; /* for the service thread to free */
	uint64_t last_busy; /* if its domain is polled */

	/* The service thread's. */
	struct transport transport;
	union address local;
	bool is_further;
};

extern struct ports {
	struct port *_Atomic first;
	_Atomic unsigned open;
} all_ports;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is declared here */
#define for_each_port(port) for (struct port *port = all_ports.first; port; port = port->next)

void port_enter(struct port *port);
/* False if another thread is inside. */
bool port_try_enter(struct port *port);
void port_leave(struct port *port);

/* The rest is for the service thread. */
enum reason port_open(const struct transport *transport, const union address *local, int wait_set, bool is_further,
		      struct port **port);
/* Inside it, with no link left. */
void port_close(struct port *port);
/* The port that the next link should use, or NULL. *count is how many of this kind are open. */
struct port *port_find(const struct transport *transport, const union address *local, unsigned *count);
/* In a fork child. */
void ports_forget(void);
