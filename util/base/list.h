/* Intrusive circular lists. A node that is on no list points at itself, so removing it twice is harmless. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define owner_of(pointer, type, field) ((type *)(void *)((char *)(pointer)-offsetof(type, field)))
#define smaller(a, b) ((a) < (b) ? (a) : (b))
#define larger(a, b) ((a) > (b) ? (a) : (b))

struct list {
	struct list *next, *previous;
};

/* The body may remove `node`, but no other. */
#define list_for_each(node, head)                                                                                      \
	for (struct list * (node) = (head)->next, *following = (node)->next; (node) != (head);                         \
	     (node) = following, following = (node)->next)

static inline void list_init(struct list *node)
{
	node->next = node->previous = node;
}

static inline bool list_empty(const struct list *head)
{
	return head->next == head;
}

static inline bool list_linked(const struct list *node)
{
	return node->next != node;
}

/* Puts `node` before `place`; before a list's head is its end. */
static inline void list_append(struct list *place, struct list *node)
{
	node->next = place;
	node->previous = place->previous;
	place->previous->next = node;
	place->previous = node;
}

static inline void list_remove(struct list *node)
{
	node->previous->next = node->next;
	node->next->previous = node->previous;
	list_init(node);
}

/* The list must not be empty. */
static inline struct list *list_pop(struct list *head)
{
	struct list *node = head->next;

	head->next = node->next;
	node->next->previous = head;
	list_init(node);
	return node;
}
