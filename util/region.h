/* Registered memory, and the check that every remote access passes. */
#pragma once

#include "util/fabric.h"
#include "util/frame.h"

struct region {
	struct fid_mr fid;
	struct domain *domain;
	struct table_node node; /* only a region with remote access is in the domain's table */
	uint8_t *base;
	uint64_t length, origin; /* the origin is the address by which peers know `base` */
	uint64_t access;
	struct counter *counter;
	unsigned grants;
};

/* The regions that one remote operation is using. Closing one of them fails that operation's connection. */
struct grant {
	struct region *regions[TARGET_LIMIT];
	unsigned count;
};

extern struct fi_ops_mr region_ops;

/* Checks key, bounds and access for all of the frame's targets, and gives their memory. On failure it holds nothing. */
bool grant_take(struct grant *grant, struct domain *domain, const struct frame *frame, uint64_t access,
		struct vector *memory);
void grant_count_write(const struct grant *grant);
bool grant_covers(const struct grant *grant, const struct region *region);
void grant_release(struct grant *grant);
