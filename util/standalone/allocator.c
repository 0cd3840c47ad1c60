#include "util/standalone/allocator.h"

#include "util/base/heap.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct heap heap;

void allocator_forget(void)
{
	mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	heap = (struct heap){ 0 };
}

/* AddressSanitizer has to see every block, and its allocator is safe for threads. */
#ifndef __SANITIZE_ADDRESS__
static void *take(size_t size)
{
	pthread_mutex_lock(&mutex);
	void *memory = heap_take(&heap, size);

	pthread_mutex_unlock(&mutex);
	return memory;
}

void *malloc(size_t size)
{
	return take(size);
}

void *calloc(size_t count, size_t size)
{
	size_t total;
	void *memory = __builtin_mul_overflow(count, size, &total) ? NULL : take(total);

	return memory ? memset(memory, 0, total) : NULL;
}

void *reallocarray(void *old, size_t count, size_t size)
{
	size_t total;
	void *memory = __builtin_mul_overflow(count, size, &total) ? NULL : take(total);

	if (memory && old) {
		memcpy(memory, old, total < heap_size_of(old) ? total : heap_size_of(old));
		free(old);
	}
	return memory;
}

char *strdup(const char *text)
{
	size_t size = strlen(text) + 1;
	char *copy = take(size);

	return copy ? memcpy(copy, text, size) : NULL;
}

void free(void *memory)
{
	pthread_mutex_lock(&mutex);
	heap_give(&heap, memory);
	pthread_mutex_unlock(&mutex);
}
#endif
