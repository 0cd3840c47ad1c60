#include "rewrite/plan.h"

#include <sys/mman.h>

/* Bun has a thousand. */
enum { MOST_PATCHES = 16384 };

/* Not from malloc: the program's allocator may not be ready, or may be the code that is being rewritten. */
enum reason plan_add(struct plan *plan, struct patch patch)
{
	if (!plan->patches) {
		void *room = mmap(NULL, MOST_PATCHES * sizeof patch, PROT_READ | PROT_WRITE,
				  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (room == MAP_FAILED)
			return REASON_MEMORY;
		plan->patches = room;
	}
	if (plan->count == MOST_PATCHES)
		return REASON_UNSAFE_SITE;

	size_t i = plan->count++;

	for (; i && plan->patches[i - 1].place > patch.place; i--)
		plan->patches[i] = plan->patches[i - 1];
	plan->patches[i] = patch;
	return REASON_NONE;
}

bool plan_overlaps(const struct plan *plan, const uint8_t *bytes, size_t size)
{
	for (size_t i = plan->count; i && bytes < plan->patches[i - 1].place + plan->patches[i - 1].size; i--)
		if (plan->patches[i - 1].place < bytes + size)
			return true;
	return false;
}

void plan_free(struct plan *plan)
{
	if (plan->patches)
		munmap(plan->patches, MOST_PATCHES * sizeof *plan->patches);
}
