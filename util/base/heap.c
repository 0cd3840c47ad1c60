#include "util/base/heap.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Small blocks share chunks, which stay until the end. A large one is a mapping, and only so many are kept. */
enum { SMALLEST_SHIFT = 8, LARGEST_SMALL = 12 << 10, CHUNK = 256 << 10, SPARE_LARGE_LIMIT = 8 << 20 };

#ifdef __SANITIZE_ADDRESS__
enum { USE_MALLOC = true }; /* reuse would hide a use after free */
#else
enum { USE_MALLOC = false };
#endif

struct heap_block {
	struct heap_block *next;
	size_t size; /* with this header */
};

/* 256, 384, 512, 768 and so on. */
static size_t size_of_class(unsigned index)
{
	return (size_t)(2 + index % 2) << (SMALLEST_SHIFT - 1 + index / 2);
}

/* The first that is large enough, which may be past HEAP_CLASSES. */
static unsigned class_of_size(size_t size)
{
	if (size <= size_of_class(0))
		return 0;

	unsigned top = 63 - __builtin_clzll(size - 1);

	return 2 * (top - SMALLEST_SHIFT) + 1 + ((size - 1) >> (top - 1) & 1);
}

void heap_init(struct heap *heap)
{
	const char *dont_fork = getenv("FI_FABSOCK_DONTFORK");

	*heap = (struct heap){ .dont_fork = dont_fork && !strcmp(dont_fork, "1") };
}

static struct heap_block *map(const struct heap *heap, size_t size)
{
	struct heap_block *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (block == MAP_FAILED)
		return NULL;
	madvise(block, size, MADV_DONTDUMP);
	if (heap->dont_fork)
		madvise(block, size, MADV_DONTFORK);
	block->size = size;
	return block;
}

static void unmap_all(struct heap_block *block)
{
	for (struct heap_block *next; block; block = next) {
		next = block->next;
		munmap(block, block->size);
	}
}

void heap_close(struct heap *heap)
{
	for (unsigned index = class_of_size(LARGEST_SMALL) + 1; index < HEAP_CLASSES; index++)
		unmap_all(heap->spare[index]);
	unmap_all(heap->chunks);
	*heap = (struct heap){ .dont_fork = heap->dont_fork };
}

static struct heap_block *cut(struct heap *heap, size_t size)
{
	if ((size_t)(heap->end - heap->fresh) < size) {
		struct heap_block *chunk = map(heap, CHUNK);

		if (!chunk)
			return NULL;
		chunk->next = heap->chunks;
		heap->chunks = chunk;
		heap->fresh = (char *)(chunk + 1);
		heap->end = (char *)chunk + CHUNK;
	}

	struct heap_block *block = (struct heap_block *)heap->fresh;

	heap->fresh += size;
	block->size = size;
	return block;
}

static struct heap_block *take_of_class(struct heap *heap, unsigned index)
{
	struct heap_block *block = heap->spare[index];
	size_t size = size_of_class(index);

	if (!block)
		return size > LARGEST_SMALL ? map(heap, size) : cut(heap, size);
	heap->spare[index] = block->next;
	if (size > LARGEST_SMALL)
		heap->spare_large_bytes -= size;
	return block;
}

void *heap_take(struct heap *heap, size_t size)
{
	if (USE_MALLOC)
		return malloc(size ?: 1);
	if (size > PTRDIFF_MAX)
		return NULL;
	size += sizeof(struct heap_block);

	unsigned index = class_of_size(size);
	struct heap_block *block = index < HEAP_CLASSES ? take_of_class(heap, index) : map(heap, size);

	return block ? block + 1 : NULL;
}

size_t heap_size_of(const void *bytes)
{
	return ((const struct heap_block *)bytes)[-1].size - sizeof(struct heap_block);
}

void heap_give(struct heap *heap, void *bytes)
{
	if (USE_MALLOC)
		free(bytes);
	if (USE_MALLOC || !bytes)
		return;

	struct heap_block *block = (struct heap_block *)bytes - 1;
	unsigned index = class_of_size(block->size);

	if (block->size > LARGEST_SMALL) {
		if (index >= HEAP_CLASSES || heap->spare_large_bytes + block->size > SPARE_LARGE_LIMIT) {
			munmap(block, block->size);
			return;
		}
		heap->spare_large_bytes += block->size;
	}
	block->next = heap->spare[index];
	heap->spare[index] = block;
}
