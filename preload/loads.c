/* This runs before libc and the sanitizers are ready, and must call neither. */
#include "preload/loads.h"

#include "preload/hook.h"
#include "preload/redirect.h"
#include "rstream/base/common.h"

void (*_Atomic loads_handler)(enum load_sign sign);

static void report(enum load_sign sign)
{
	void (*handler)(enum load_sign) = loads_handler;

	if (handler)
		handler(sign);
}

EXPORT void __gmon_start__(void);

void __gmon_start__(void)
{
	report(LOAD_INITIALIZING);
}

/* RTLD_NEXT and RTLD_DEFAULT go by the return address. */
#define LOOK_UP_HOOK(name)                                                                                             \
	void *before_##name(void);                                                                                     \
	JUMPING_HOOK(name, before_##name);                                                                             \
	__attribute__((used)) void *before_##name(void)                                                                \
	{                                                                                                              \
		report(LOAD_LOOKING_UP);                                                                               \
		return redirect_original(&hooked_##name);                                                              \
	}

LOOK_UP_HOOK(dlsym)
#ifdef __GLIBC__
LOOK_UP_HOOK(dlvsym)
#endif
