/* The smallest buffers share slabs. A pool would keep those for good, and thousands of idle streams would pay. */
#include "rstream/link/trunk/buffer.h"

#include <sys/queue.h>

#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/link/budget.h"

enum { SMALLEST = 1024, GROWTH = 4, IN_SLAB = 60 };

static const uint64_t ALL_FREE = (UINT64_C(1) << IN_SLAB) - 1;

struct small_buffer {
	_Alignas(64) uint8_t bytes[SMALLEST];
	struct buffer_slab *slab;
};

struct buffer_slab {
	LIST_ENTRY(buffer_slab) in_list;
	uint64_t free;
	struct small_buffer buffers[IN_SLAB];
};

/* Those with a free buffer, under pool_lock. */
static LIST_HEAD(, buffer_slab) slabs;

static void *get_small(void)
{
	struct small_buffer *buffer = NULL;

	lock(&pool_lock);
	struct buffer_slab *slab = LIST_FIRST(&slabs);

	if (!slab && (slab = secret_pages_get(sizeof *slab))) {
		slab->free = ALL_FREE;
		LIST_INSERT_HEAD(&slabs, slab, in_list);
	}
	if (slab) {
		buffer = &slab->buffers[__builtin_ctzll(slab->free)];
		buffer->slab = slab;
		if (!(slab->free &= slab->free - 1))
			LIST_REMOVE(slab, in_list);
	}
	unlock(&pool_lock);
	return buffer;
}

/* The last slab with room stays, so that streams which come and go make no system call. */
static void put_small(struct small_buffer *buffer)
{
	struct buffer_slab *slab = buffer->slab;

	lock(&pool_lock);
	if (!slab->free)
		LIST_INSERT_HEAD(&slabs, slab, in_list);
	slab->free |= UINT64_C(1) << (buffer - slab->buffers);

	bool spare = slab->free == ALL_FREE && (LIST_FIRST(&slabs) != slab || LIST_NEXT(slab, in_list));

	if (spare)
		LIST_REMOVE(slab, in_list);
	unlock(&pool_lock);
	if (spare)
		pages_put(slab, sizeof *slab);
}

struct byte_ring buffer_get(size_t needed, uint32_t window)
{
	size_t size = SMALLEST;

	while (size < needed)
		size = least(size * GROWTH, window);
	if (!budget_take_private(size, size))
		return (struct byte_ring){ 0 };

	void *bytes = size == SMALLEST ? get_small() : secret_pages_get(size);

	if (!bytes)
		budget_give_private(size, size);
	return (struct byte_ring){ bytes, size };
}

void buffer_put(struct byte_ring buffer)
{
	if (buffer.size == SMALLEST)
		put_small((struct small_buffer *)buffer.bytes);
	else
		pages_put(buffer.bytes, buffer.size);
	budget_give_private(buffer.size, buffer.size);
}

void buffer_forget(void)
{
	LIST_INIT(&slabs);
}
