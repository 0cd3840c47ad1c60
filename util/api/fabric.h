/* Fabrics and domains. An object counts the `users` that refer to it, and will not close while it has any. */
#pragma once

#include "util/base/pool.h"
#include "util/base/table.h"
#include "util/wire/connection.h"

#include <rdma/fi_domain.h>

struct provider_fabric {
	struct fid_fabric fid;
	const struct provider_transport *transport;
	struct loop loop;
	struct transport_network *network;
	unsigned users;
	struct buffer_pool receives;
	struct connection_set connections;
	/* Automatic progress. */
	pthread_t thread;
	int stop_fd; /* -1 while there is no thread */
};

struct provider_domain {
	struct fid_domain fid;
	struct provider_fabric *fabric;
	unsigned users;
	uint32_t address_format;
	bool virtual_addresses, provider_keys;
	struct table regions;
	struct event_queue *events;
	bool reports_regions;
	struct list triggers; /* in the order of their thresholds */
	struct task fire;
};

/* Starts the progress thread if `info` asks for automatic progress. It runs until the fabric closes. */
int fabric_meet_progress(struct provider_fabric *fabric, const struct fi_info *info);
/* These take the lock. Releasing fails with -FI_EBUSY if the object that leaves still has users itself. */
void fabric_hold(struct provider_fabric *fabric, unsigned *parent_users);
int fabric_release(struct provider_fabric *fabric, unsigned *parent_users, const unsigned *own_users);

int domain_open(struct fid_fabric *fid, struct fi_info *info, struct fid_domain **result, void *context);
