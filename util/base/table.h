/* An intrusive hash table with 64-bit keys, which may repeat. All zeroes is an empty table; inserting cannot fail. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct table_node {
	struct table_node *next;
	uint64_t key;
};

struct table {
	struct table_node **buckets; /* NULL while `only` is the one bucket */
	struct table_node *only;
	size_t mask, count;
};

#define table_for_each(node, table, key)                                                                               \
	for (struct table_node * (node) = table_find(table, key); (node); (node) = table_next(node))

void table_insert(struct table *table, struct table_node *node, uint64_t key);
void table_remove(struct table *table, struct table_node *node);
struct table_node *table_find(struct table *table, uint64_t key);
/* The next node with the same key. */
struct table_node *table_next(const struct table_node *node);
