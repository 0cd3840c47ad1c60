/*
 * A bundled provider as a module that needs no libfabric, no AF_NETLINK, and neither the allocator nor the environment
 * of the program. Both stacks include this.
 */
#pragma once

#include <rdma/providers/fi_prov.h>
#include <stddef.h>

#define STANDALONE_SYMBOL "fabsock_standalone"

struct standalone_host {
	char *(*getenv)(const char *name);
	void (*warn)(const char *text);
};

struct standalone {
	/* `host` must last. */
	struct fi_provider *(*start)(const struct standalone_host *host);
	struct fi_info *(*dupinfo)(const struct fi_info *info);
	void (*freeinfo)(struct fi_info *info);
	void *(*calloc)(size_t count, size_t size);
	void (*free)(void *memory);
	/* In a fork child, which must not free what it has inherited. */
	void (*forget)(void);
};
