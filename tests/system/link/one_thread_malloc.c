/* An allocator for a program with one thread, like bash's. It ends the process if another thread enters it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HEADER = 16 };

static _Alignas(HEADER) char heap[64 << 20];
static size_t used;

static void require_first_thread(void)
{
	static const char complaint[] = "another thread entered the allocator\n";

	if (gettid() != getpid())
		_exit(write(STDERR_FILENO, complaint, sizeof complaint - 1) > 0 ? 1 : 2);
}

/* Nothing is reused, so every block is zeroed. */
static void *take(size_t size)
{
	char *block = heap + used;

	require_first_thread();
	if (size > sizeof heap / 2 || used > sizeof heap / 4)
		return NULL;
	used += HEADER + (size + HEADER - 1) / HEADER * HEADER;
	memcpy(block, &size, sizeof size);
	return block + HEADER;
}

void *malloc(size_t size)
{
	return take(size);
}

void *calloc(size_t count, size_t size)
{
	return take(count * size);
}

void *realloc(void *old, size_t size)
{
	void *block = take(size);
	size_t had;

	if (!old || !block)
		return block;
	memcpy(&had, (char *)old - HEADER, sizeof had);
	return memcpy(block, old, had < size ? had : size);
}

void free(void *block)
{
	if (block)
		require_first_thread();
}
