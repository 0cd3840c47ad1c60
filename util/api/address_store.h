/* The table behind an address vector: in this process's memory, or in named shared memory. */
#pragma once

#include "util/base/address.h"
#include "util/base/table.h"

#include <rdma/fabric.h>

struct address_store {
	/* Private: an array of entries with holes, and an index by address. */
	struct stored_address **entries;
	size_t capacity, first_hole;
	struct table index;
	/* Shared. */
	struct shared_addresses *shared;
	size_t shared_size;
	int fd;
	char *owned_name; /* its creator unlinks it */
	bool read_only;
};

/* A store of all zeroes is private and empty. This makes it shared, and gives the array of its fi_addr_t values. */
int address_store_share(struct address_store *store, const char *name, size_t count, bool read_only, void **map);
void address_store_close(struct address_store *store);
/* Takes the lowest free index. */
int address_store_add(struct address_store *store, const union inet_address *address, fi_addr_t *index);
int address_store_remove(struct address_store *store, fi_addr_t index);
bool address_store_get(const struct address_store *store, fi_addr_t index, union inet_address *address);
/* FI_ADDR_NOTAVAIL if it is not there. */
fi_addr_t address_store_find(struct address_store *store, const union inet_address *address);
