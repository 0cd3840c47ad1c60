/* RLIMIT_MEMLOCK is the program's to spend. The kernel's socket buffers do not count against it, and neither do rings.
 */
#include "preload/preload.h"

#include <sys/resource.h>

#include "rstream/base/shared.h"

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
	process_suspend(REASON_MEMORY, false);
	shared_stay_unlocked();
	int result = NEXT(mlockall)(flags);

	process_resume();
	return result;
}
