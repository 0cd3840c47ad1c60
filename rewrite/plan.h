/* The changes to one object's code. Planning only reads the code; plan_apply makes them all, or none. */
#pragma once

#include <stddef.h>

#include "rewrite/image.h"
#include "rstream/base/reason.h"

enum { SYSCALL_SIZE = 2, JUMP_SIZE = 5, LONGEST_INSTRUCTION = 15 };

/* Each site gets a stub: a few instructions of ours, which a jump of JUMP_SIZE bytes reaches. */
enum patch_kind {
	/* The site becomes a short jump to `place`, which is padding, and there the jump to the stub goes. */
	PATCH_IN_PADDING,
	/* The same, but an instruction moves out of `place` to make room. */
	PATCH_IN_INSTRUCTION,
	/* The instructions from `place` up to the site move into the stub. The site itself stays. */
	PATCH_GO,
};

struct patch {
	enum patch_kind kind;
	const uint8_t *site, *place;
	unsigned size; /* of the place */
};

struct plan {
	struct patch *patches; /* sorted by place */
	size_t count;
};

enum reason plan_add(struct plan *plan, struct patch patch);
/* Whether a patch has taken any of these bytes. */
bool plan_overlaps(const struct plan *plan, const uint8_t *bytes, size_t size);
void plan_free(struct plan *plan);

enum reason plan_apply(const struct plan *plan, const struct dl_phdr_info *object);
