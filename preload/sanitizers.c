/* Getting on with ThreadSanitizer. */
#include "preload/redirect.h"
#include "rstream/base/common.h"

#if defined(__has_feature)
#if __has_feature(thread_sanitizer) && !defined(__SANITIZE_THREAD__)
#define __SANITIZE_THREAD__ 1
#endif
#endif

#ifdef __SANITIZE_THREAD__

/* Its runtime must stay nearest to libc, or it would start threads and install handlers through instrumented hooks. */
const bool redirect_is_wanted = false;

#else

const bool redirect_is_wanted = true;

/* In a program that is built with it, it sees our calls of memcpy but not our locks, and would report races. */
EXPORT const char *__tsan_default_suppressions(void);

const char *__tsan_default_suppressions(void)
{
	return "race:libfabsock\n";
}

#endif
