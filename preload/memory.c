/* Limits on memory are the program's to spend, since the kernel's socket buffers do not count against them. */
#include "preload/preload.h"

#include <sys/resource.h>

#include "rstream/base/shared.h"
#include "rstream/base/space.h"

static bool is_locking_limited(void)
{
	struct rlimit limit;

	return !getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY;
}

/* The kernel holds the whole address space against the limit, so the rings are unmapped meanwhile. */
HOOK(int, mlockall, int flags)
{
	if (guard.depth || !is_locking_limited())
		return NEXT(mlockall)(flags);
	process_hand_back(REASON_MEMORY, STREAMS_UNTIL_RESUME);
	shared_stay_unlocked();
	int result = NEXT(mlockall)(flags);

	process_resume();
	return result;
}

/* All links are given up, and busy streams then take what fits the new share. */
long preload_obey_limit(long resource, const void *limit, long result)
{
	bool exceeded = false;

	if (result || !limit || ((int)resource != RLIMIT_AS && (int)resource != RLIMIT_DATA))
		return result;
	space_note_new_limit();
	IF_ACTIVE(exceeded = space_is_exceeded());
	if (exceeded) {
		process_hand_back(REASON_MEMORY, STREAMS_UNTIL_RESUME);
		process_resume();
	}
	return result;
}
