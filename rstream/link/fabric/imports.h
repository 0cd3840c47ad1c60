/* Points a loaded library's calls of some functions at others, whichever definitions the dynamic linker chose. */
#pragma once

#include <link.h>
#include <stddef.h>

struct import {
	const char *name;
	void *replacement;
};

/* `object` must be fully relocated, and stay loaded during the call. A slot that cannot be written stays as it is. */
void imports_replace(const struct link_map *object, const struct import *imports, size_t count);
