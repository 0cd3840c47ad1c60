/* dlmopen. A new link-map namespace has a libc of its own and no preload, so its calls are past our sight. */
#include "preload/preload.h"

#include <dlfcn.h>

#ifdef __GLIBC__

/* Returns the function to go on with. */
void *before_dlmopen(Lmid_t namespace);

__attribute__((used)) void *before_dlmopen(Lmid_t namespace)
{
	if (namespace != LM_ID_BASE) {
		/* Another library's constructor may come before ours. */
		engine_start();
		process_hand_back(REASON_DIRECT, STREAMS_FOR_GOOD);
	}
	return REAL(dlmopen);
}

/* glibc takes the search path and $ORIGIN from the return address. */
JUMPING_HOOK(dlmopen, before_dlmopen);

#endif
