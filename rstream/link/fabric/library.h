/* The few libfabric functions that are not inline. The preload finds them with dlvsym; a provider links them. */
#pragma once

#include <rdma/fabric.h>

#include "rstream/link/fabric/address.h"

#define LIBRARY_API_VERSION FI_VERSION(1, 17)

struct library {
	int (*getinfo)(uint32_t version, const char *node, const char *service, uint64_t flags,
		       const struct fi_info *hints, struct fi_info **info);
	int (*fabric)(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context);
	struct fi_info *(*dupinfo)(const struct fi_info *info);
	void (*freeinfo)(struct fi_info *info);
	/* The heap that `freeinfo` returns to. Links use no other, since the program's may be for one thread only. */
	void *(*calloc)(size_t count, size_t size);
	void (*free)(void *memory);
	bool bundled; /* `getinfo` and `fabric` are those of one of our own providers */
};

static inline bool library_has_ip(const struct fi_info *info)
{
	return info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
	       info->addr_format == FI_SOCKADDR_IN6;
}

/* Replaces an address of an fi_info with a copy of this one. False without memory. */
bool library_store_address(const struct library *library, const union address *address, void **field, size_t *length);
