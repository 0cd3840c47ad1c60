/* Address vectors. Maps and tables are alike: an fi_addr_t is an index, with a receive context in its top bits. */
#pragma once

#include "util/api/address_store.h"
#include "util/api/fabric.h"

struct address_vector {
	struct fid_av fid;
	struct provider_domain *domain;
	unsigned users;
	struct address_store store;
	unsigned context_bits;
	bool asynchronous;
	struct event_queue *events;
};

int address_vector_open(struct fid_domain *fid, struct fi_av_attr *attr, struct fid_av **result, void *context);
/* `context` may be NULL. */
bool address_vector_get(const struct address_vector *vector, fi_addr_t handle, union inet_address *address,
			uint8_t *context);
