/* Registered memory, and the check that every remote access passes. */
#pragma once

#include "util/api/fabric.h"
#include "util/wire/payload.h"

struct region {
	struct fid_mr fid;
	struct provider_domain *domain;
	struct table_node node; /* only a region with remote access is in the domain's table */
	uint8_t *base;
	uint64_t length, origin; /* the origin is the address by which peers know `base` */
	uint64_t access;
	struct counter *counter;
	unsigned grants;
};

extern struct fi_ops_mr region_ops;

/* Checks key, bounds and access for all of the frame's targets, and gives their memory. On failure it holds nothing. */
bool grant_take(struct grant *grant, struct provider_domain *domain, const struct frame *frame, uint64_t access,
		struct vector *memory);
void grant_count_write(const struct grant *grant);
void grant_release(struct grant *grant);
