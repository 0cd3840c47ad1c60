#include "tools/tree.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "tools/command.h"

static int compare_keys(const void *first, const void *second)
{
	const struct tree_key *a = first, *b = second;

	return (a->first > b->first) - (a->first < b->first) ?: (a->second > b->second) - (a->second < b->second);
}

void *tree_find(const struct tree *tree, struct tree_key key)
{
	void **node = tfind(&key, &tree->root, compare_keys);

	return node ? *node : NULL;
}

void *tree_get(struct tree *tree, struct tree_key key, size_t size)
{
	struct tree_key *record = tree_find(tree, key);

	if (record)
		return record;
	record = memset(resize(NULL, 1, size), 0, size);
	*record = key;
	if (!tsearch(record, &tree->root, compare_keys))
		fail(EXIT_FAILURE, "out of memory");
	if (!(tree->count & (tree->count - 1)))
		tree->records = resize(tree->records, 2 * tree->count, sizeof(*tree->records));
	tree->records[tree->count++] = record;
	return record;
}
