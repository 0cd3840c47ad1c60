#include "util/base/table.h"

#include <stdlib.h>

static struct table_node **bucket_of(struct table *table, uint64_t key)
{
	if (!table->buckets)
		return &table->only;
	return &table->buckets[((key ^ key >> 32) * 0x9e3779b97f4a7c15ULL >> 32) & table->mask];
}

static void link_last(struct table *table, struct table_node *node)
{
	struct table_node **place = bucket_of(table, node->key);

	while (*place)
		place = &(*place)->next;
	node->next = NULL;
	*place = node;
}

/* Without memory the chains only get longer. */
static void grow(struct table *table)
{
	struct table old = *table;
	size_t size = (old.mask + 1) * 4;
	struct table_node **buckets = calloc(size, sizeof(void *));

	if (!buckets)
		return;
	*table = (struct table){ .buckets = buckets, .mask = size - 1, .count = old.count };
	for (size_t i = 0; i <= old.mask; i++) {
		struct table_node *node = old.buckets ? old.buckets[i] : old.only;

		while (node) {
			struct table_node *next = node->next;

			link_last(table, node);
			node = next;
		}
	}
	free(old.buckets);
}

void table_insert(struct table *table, struct table_node *node, uint64_t key)
{
	if (++table->count > table->mask + 4)
		grow(table);
	node->key = key;
	link_last(table, node);
}

void table_remove(struct table *table, struct table_node *node)
{
	struct table_node **place = bucket_of(table, node->key);

	while (*place != node)
		place = &(*place)->next;
	*place = node->next;
	if (--table->count == 0) {
		free(table->buckets);
		*table = (struct table){ 0 };
	}
}

static struct table_node *first_with(struct table_node *node, uint64_t key)
{
	while (node && node->key != key)
		node = node->next;
	return node;
}

struct table_node *table_find(struct table *table, uint64_t key)
{
	return first_with(*bucket_of(table, key), key);
}

struct table_node *table_next(const struct table_node *node)
{
	return first_with(node->next, node->key);
}
