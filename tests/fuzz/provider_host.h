/* For the providers' fuzz targets: an endpoint with memory and posted work, on a transport that the target supplies. */
#pragma once

#include "tests/fuzz/fuzz.h"
#include "util/api/provider.h"

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

struct host {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *events;
	struct fid_cq *queue;
	struct fid_av *vector;
	struct fid_pep *passive;
	struct fid_ep *endpoint;
	struct fid_mr *regions[2];
	uint8_t *open_memory, *read_only_memory, *buffer;
};

extern const union inet_address host_address, host_peer;

/* A MSG host listens, and accepts its first request; the others know `host_peer` as address 0. */
void host_open(struct host *host, const struct provider_transport *transport, enum fi_ep_type type);
/* Does one thing that an application might, chosen by `choice`. */
void host_act(struct host *host, uint8_t choice);
void host_close(struct host *host);
