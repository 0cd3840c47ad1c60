/*
 * Memory without malloc, which a signal handler or an allocator's own start-up may have interrupted. A pool's objects
 * stay mapped and of their type for good, so a stale pointer may be locked and then checked.
 */
#pragma once

#include "rstream/base/lock.h"

struct pool {
	size_t size;
	void *free;
	char *fresh, *end;
	void *(*get_pages)(size_t size); /* in place of pages_get */
};

#define POOL_OF(type)                                                                                                  \
	{                                                                                                              \
		.size = sizeof(type)                                                                                   \
	}

/* Returns an object as it was put, zeroed if it is new, or NULL. */
void *pool_get(struct pool *pool);
void pool_put(struct pool *pool, void *object);

/* Zeroed private pages, or NULL. */
void *pages_get(size_t size);
void pages_put(void *pages, size_t size);
/* Grows *pages to hold at least `wanted` bytes; they may move. */
bool pages_reserve(void *pages_pointer, size_t *size, size_t wanted);

/* Held across fork. */
extern struct lock pool_lock;
