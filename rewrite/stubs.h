/*
 * The memory that a plan's jumps lead to.
 *
 * An instruction that moves out leaves six bytes, e9 e9 A B C D, which are two jumps. Whoever comes to the instruction
 * takes the first, to its copy. That fixes A, B and C. The site's short jump takes the second, which can then lead only
 * to a certain address, for each D. A relay there jumps on to the site's stub.
 */
#pragma once

#include "rewrite/plan.h"

struct stub_area {
	uint8_t *start;
	size_t size;
};

struct stubs {
	struct stub_area slots; /* one for each patch: its stub, and the instruction that has moved */
	struct stub_area relays; /* as wide as the code, and mostly untouched */
	uint8_t top_byte; /* D */
};

/* Maps and fills it, and makes it executable. After a failure too, stubs_free undoes that. */
enum reason stubs_make(struct stubs *stubs, const struct plan *plan);
void stubs_free(const struct stubs *stubs);
/* Writes the bytes that go into a patch's place, and returns their number. The last five are the site's jump. */
size_t stubs_jumps(const struct stubs *stubs, const struct plan *plan, size_t index, uint8_t jumps[1 + JUMP_SIZE]);
