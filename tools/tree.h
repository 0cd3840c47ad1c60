/* Records that are found by two numbers, and never move. Each begins with its key. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct tree_key {
	uint64_t first, second;
};

/* Starts zeroed. */
struct tree {
	void *root;
	void **records; /* in the order in which they were made */
	size_t count;
};

/* NULL if there is none. */
void *tree_find(const struct tree *tree, struct tree_key key);
/* Makes a zeroed record of this size if there is none. */
void *tree_get(struct tree *tree, struct tree_key key, size_t size);
