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
		process_abandon(REASON_DIRECT);
	}
	return REAL(dlmopen);
}

/* glibc takes the search path and $ORIGIN from the return address, so this must end in a jump, which C cannot promise.
 */
#if defined(__x86_64__)
#define PUSH(name) "push %" name "\n.cfi_adjust_cfa_offset 8\n"
#define POP(name) "pop %" name "\n.cfi_adjust_cfa_offset -8\n"
#define SAVE_ARGUMENTS PUSH("rdi") PUSH("rsi") PUSH("rdx")
#define RESTORE_ARGUMENTS POP("rdx") POP("rsi") POP("rdi")
#define CALL_AND_JUMP(name) SAVE_ARGUMENTS "call " name "\n" RESTORE_ARGUMENTS "jmp *%rax\n"
#else
#define SAVE_ARGUMENTS "stp x0, x1, [sp, -32]!\n.cfi_def_cfa_offset 32\nstp x2, x30, [sp, 16]\n.cfi_offset 30, -8\n"
#define RESTORE_ARGUMENTS "ldp x2, x30, [sp, 16]\n.cfi_restore 30\nldp x0, x1, [sp], 32\n.cfi_def_cfa_offset 0\n"
#define CALL_AND_JUMP(name) SAVE_ARGUMENTS "bl " name "\nmov x16, x0\n" RESTORE_ARGUMENTS "br x16\n"
#endif

extern typeof(dlmopen) hook_dlmopen __attribute__((visibility("hidden")));
ASSEMBLY_FUNCTION("hook_dlmopen", ".hidden hook_dlmopen\n" CALL_AND_JUMP("before_dlmopen"));
EXPORT_HOOK(dlmopen, hook_dlmopen);

#endif
