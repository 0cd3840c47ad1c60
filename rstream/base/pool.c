#include "rstream/base/pool.h"

#include <string.h>
#include <sys/mman.h>

#include "rstream/base/limits.h"

enum { SLAB = 1 << 16, PAGE = 4096 };

struct lock pool_lock = LOCK_OF(RANK_POOL);

/* The free list runs behind the objects, so that putting one changes none of its fields. */
static void **next_free(const struct pool *pool, void *object)
{
	return (void **)((char *)object + ((pool->size + 7) & ~(size_t)7));
}

static void *carve(struct pool *pool)
{
	size_t stride = (pool->size + 2 * sizeof(void *) + CACHE_LINE - 2) & ~(size_t)(CACHE_LINE - 1);

	if ((size_t)(pool->end - pool->fresh) < stride) {
		char *slab = (pool->get_pages ?: pages_get)(most(SLAB, stride));

		if (!slab)
			return NULL;
		pool->fresh = slab;
		pool->end = slab + most(SLAB, stride);
	}
	pool->fresh += stride;
	return pool->fresh - stride;
}

void *pool_get(struct pool *pool)
{
	lock(&pool_lock);
	void *object = pool->free;

	if (object)
		pool->free = *next_free(pool, object);
	else
		object = carve(pool);
	unlock(&pool_lock);
	return object;
}

void pool_put(struct pool *pool, void *object)
{
	lock(&pool_lock);
	*next_free(pool, object) = pool->free;
	pool->free = object;
	unlock(&pool_lock);
}

void *pages_get(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return pages == MAP_FAILED ? NULL : pages;
}

void pages_put(void *pages, size_t size)
{
	if (pages)
		munmap(pages, size);
}

bool pages_reserve(void *pages_pointer, size_t *size, size_t wanted)
{
	if (wanted <= *size)
		return true;

	size_t larger = (most(wanted, 2 * *size) + PAGE - 1) & ~(size_t)(PAGE - 1);
	void *old, *pages = pages_get(larger);

	if (!pages)
		return false;
	memcpy(&old, pages_pointer, sizeof old);
	if (old)
		memcpy(pages, old, *size);
	memcpy(pages_pointer, &pages, sizeof pages);
	pages_put(old, *size);
	*size = larger;
	return true;
}
