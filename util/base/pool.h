/* Keeps a bounded number of free buffers of one size. The caller provides the locking. */
#pragma once

#include <stdlib.h>

struct buffer_pool {
	void *spare;
	size_t size, spare_count, spare_limit;
};

static inline void buffer_pool_init(struct buffer_pool *pool, size_t size, size_t spare_limit)
{
#ifdef __SANITIZE_ADDRESS__
	spare_limit = 0; /* reuse would hide a use after free */
#endif
	*pool = (struct buffer_pool){ .size = size, .spare_limit = spare_limit };
}

/* The buffer is not cleared. */
static inline void *buffer_take(struct buffer_pool *pool)
{
	void *buffer = pool->spare;

	if (!buffer)
		return malloc(pool->size);
	pool->spare = *(void **)buffer;
	pool->spare_count--;
	return buffer;
}

static inline void buffer_give(struct buffer_pool *pool, void *buffer)
{
	if (pool->spare_count >= pool->spare_limit) {
		free(buffer);
		return;
	}
	*(void **)buffer = pool->spare;
	pool->spare = buffer;
	pool->spare_count++;
}

static inline void buffer_pool_drain(struct buffer_pool *pool)
{
	while (pool->spare)
		free(buffer_take(pool));
}
