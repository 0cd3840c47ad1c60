#include "util/api/address_store.h"

#include "util/base/list.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SHARED_VERSION = 0x66617601, SHARED_MINIMUM = 4096, SHARED_LIMIT = 1 << 24 };

struct stored_address {
	struct table_node node;
	union inet_address address;
	fi_addr_t index;
};

/*
 * See docs/formats/shared-address-vector.md. Writers hold flock. A slot's address is stored before its index (release),
 * and readers load the index first (acquire), so they need no lock.
 */
struct shared_addresses {
	uint32_t version, capacity;
	_Atomic uint64_t used;
	_Atomic uint64_t indexes[]; /* FI_ADDR_NOTAVAIL in a hole; the addresses follow */
};

static size_t shared_size(size_t capacity)
{
	return sizeof(struct shared_addresses) + capacity * (sizeof(uint64_t) + sizeof(union inet_address));
}

static union inet_address *shared_slot(const struct address_store *store, size_t index)
{
	return (union inet_address *)(void *)&store->shared->indexes[store->capacity] + index;
}

static size_t shared_used(const struct address_store *store)
{
	uint64_t used = store->shared->used;

	return smaller(used, store->capacity);
}

static int map_shared(struct address_store *store, size_t count)
{
	struct shared_addresses header = { SHARED_VERSION, larger(count, SHARED_MINIMUM), 0 };
	struct stat status;
	void *memory;

	if (fstat(store->fd, &status))
		return -errno;
	if (status.st_uid != geteuid())
		return -FI_EACCES;
	if (!status.st_size && !store->read_only) {
		status.st_size = shared_size(header.capacity);
		if (ftruncate(store->fd, status.st_size) || pwrite(store->fd, &header, sizeof(header), 0) < 0)
			return -errno;
	}
	if (pread(store->fd, &header, sizeof(header), 0) != sizeof(header) || header.version != SHARED_VERSION ||
	    header.capacity > SHARED_LIMIT || (size_t)status.st_size != shared_size(header.capacity))
		return -FI_EINVAL;
	memory = mmap(NULL, status.st_size, PROT_READ | (store->read_only ? 0 : PROT_WRITE), MAP_SHARED, store->fd, 0);
	if (memory == MAP_FAILED)
		return -errno;
	store->shared = memory;
	store->shared_size = status.st_size;
	store->capacity = header.capacity;
	return 0;
}

static void release_file(struct address_store *store)
{
	close(store->fd);
	if (store->owned_name)
		shm_unlink(store->owned_name);
	free(store->owned_name);
}

int address_store_share(struct address_store *store, const char *name, size_t count, bool read_only, void **map)
{
	char path[NAME_MAX];
	int error;

	if (count > SHARED_LIMIT || snprintf(path, sizeof(path), "/fabsock-av-%u-%s", geteuid(), name) >= NAME_MAX)
		return -FI_EINVAL;
	for (char *slash = path; (slash = strchr(slash + 1, '/'));)
		*slash = '_';
	store->read_only = read_only;
	store->fd = read_only ? -1 : shm_open(path, O_RDWR | O_CREAT | O_EXCL, 0600);
	if (store->fd >= 0)
		store->owned_name = strdup(path);
	else
		store->fd = shm_open(path, read_only ? O_RDONLY : O_RDWR, 0);
	if (store->fd < 0)
		return -errno;
	flock(store->fd, LOCK_EX);
	error = map_shared(store, count);
	flock(store->fd, LOCK_UN);
	if (error)
		release_file(store);
	else
		*map = (void *)store->shared->indexes;
	return error;
}

void address_store_close(struct address_store *store)
{
	if (store->shared) {
		munmap(store->shared, store->shared_size);
		release_file(store);
		return;
	}
	for (size_t i = 0; i < store->capacity; i++)
		address_store_remove(store, i);
	free(store->entries);
}

static int add_shared(struct address_store *store, const union inet_address *address, fi_addr_t *index)
{
	size_t slot = 0, used;

	flock(store->fd, LOCK_EX);
	used = shared_used(store);
	while (slot < used && store->shared->indexes[slot] == slot)
		slot++;
	if (slot < store->capacity) {
		*shared_slot(store, slot) = *address;
		store->shared->indexes[slot] = *index = slot;
		store->shared->used = larger(used, slot + 1);
	}
	flock(store->fd, LOCK_UN);
	return slot < store->capacity ? 0 : -FI_ENOSPC;
}

static bool grow(struct address_store *store)
{
	size_t capacity = larger(store->capacity * 2, 16);
	struct stored_address **entries = reallocarray(store->entries, capacity, sizeof(void *));

	if (!entries)
		return false;
	memset(entries + store->capacity, 0, (capacity - store->capacity) * sizeof(void *));
	store->entries = entries;
	store->capacity = capacity;
	return true;
}

int address_store_add(struct address_store *store, const union inet_address *address, fi_addr_t *index)
{
	struct stored_address *entry;

	if (store->shared)
		return store->read_only ? -FI_EACCES : add_shared(store, address, index);
	while (store->first_hole < store->capacity && store->entries[store->first_hole])
		store->first_hole++;
	if (store->first_hole == store->capacity && !grow(store))
		return -FI_ENOMEM;
	entry = malloc(sizeof(*entry));
	if (!entry)
		return -FI_ENOMEM;
	entry->address = *address;
	entry->index = *index = store->first_hole;
	store->entries[entry->index] = entry;
	table_insert(&store->index, &entry->node, address_hash(address));
	return 0;
}

int address_store_remove(struct address_store *store, fi_addr_t index)
{
	union inet_address address;

	if (store->read_only)
		return -FI_EACCES;
	if (!address_store_get(store, index, &address))
		return -FI_EINVAL;
	if (store->shared) {
		store->shared->indexes[index] = FI_ADDR_NOTAVAIL;
		return 0;
	}
	table_remove(&store->index, &store->entries[index]->node);
	free(store->entries[index]);
	store->entries[index] = NULL;
	store->first_hole = smaller(store->first_hole, index);
	return 0;
}

bool address_store_get(const struct address_store *store, fi_addr_t index, union inet_address *address)
{
	if (store->shared)
		return index < shared_used(store) && store->shared->indexes[index] == index &&
		       address_import(address, shared_slot(store, index), sizeof(*address));
	if (index >= store->capacity || !store->entries[index])
		return false;
	*address = store->entries[index]->address;
	return true;
}

fi_addr_t address_store_find(struct address_store *store, const union inet_address *address)
{
	for (size_t i = 0; store->shared && i < shared_used(store); i++)
		if (store->shared->indexes[i] == i && address_equal(shared_slot(store, i), address))
			return i;
	table_for_each(node, &store->index, address_hash(address)) {
		struct stored_address *entry = owner_of(node, struct stored_address, node);

		if (address_equal(&entry->address, address))
			return entry->index;
	}
	return FI_ADDR_NOTAVAIL;
}
