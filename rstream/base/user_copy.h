/*
 * Copying from and to memory that the program has named, which may not be there. As in the kernel, a fault at one of
 * these instructions makes the copy fail. That takes the handler of fault.h; without it a fault is the program's.
 */
#pragma once

#include "rstream/base/common.h"

/* False after a fault, when any part of the bytes may have been copied. */
__attribute__((visibility("hidden"))) bool user_copy(void *to, const void *from, size_t length);
/* The same for whole cache lines at `to`, by stores that pass the cache by and are ordered before any later one. */
__attribute__((visibility("hidden"))) bool user_copy_streaming(void *to, const void *from, size_t length);

/* For a fault's ucontext_t: whether it struck in a copy, which then fails when the handler returns. */
bool user_copy_recover(void *context);

/* Reads a byte of each page. */
static inline bool user_is_readable(const void *memory, size_t length)
{
	uintptr_t start = (uintptr_t)memory;
	char byte;

	for (uintptr_t at = start; at - start < length; at = (at | (SMALLEST_PAGE - 1)) + 1)
		if (unlikely(!at || !user_copy(&byte, (const void *)at, 1)))
			return false;
	return true;
}
