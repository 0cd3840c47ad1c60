/*
 * Memory for buffers that hold the application's bytes. No core dump holds it, and with FI_FABSOCK_DONTFORK=1 no fork
 * child has it. The caller provides the locking.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { HEAP_CLASSES = 21 };

struct heap {
	struct heap_block *spare[HEAP_CLASSES];
	size_t spare_large_bytes;
	struct heap_block *chunks; /* what small blocks are cut from */
	char *fresh, *end;
	bool dont_fork;
};

void heap_init(struct heap *heap);
/* Everything must have been given back. */
void heap_close(struct heap *heap);
/* Aligned as by malloc, and not cleared. NULL without memory. */
void *heap_take(struct heap *heap, size_t size);
/* What a block can hold. Not under AddressSanitizer. */
size_t heap_size_of(const void *bytes);
/* NULL is fine too. */
void heap_give(struct heap *heap, void *bytes);
