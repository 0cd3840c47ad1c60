/* The few libfabric functions that are not inline. The preload finds them with dlvsym; a provider links them. */
#pragma once

#include <rdma/fabric.h>

#define LIBRARY_API_VERSION FI_VERSION(1, 17)

struct library {
	int (*getinfo)(uint32_t version, const char *node, const char *service, uint64_t flags,
		       const struct fi_info *hints, struct fi_info **info);
	int (*fabric)(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context);
	struct fi_info *(*dupinfo)(const struct fi_info *info);
	void (*freeinfo)(struct fi_info *info);
	bool bundled; /* `getinfo` and `fabric` are those of one of our own providers */
};
