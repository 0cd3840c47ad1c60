/* Keeps the library's fork handlers innermost, even where another library's constructor runs before ours. */
#include "preload/preload.h"

/*
 * pthread_atfork is linked into its caller, and comes here. ThreadSanitizer calls it before it can run instrumented
 * code, so its build goes without.
 */
#ifndef __SANITIZE_THREAD__
HOOK(int, __register_atfork, void (*prepare)(void), void (*parent)(void), void (*child)(void), void *module)
{
	process_watch_forks();
	return NEXT(__register_atfork)(prepare, parent, child, module);
}
#endif

HOOK(pid_t, fork, void)
{
	process_expect_fork();
	return NEXT(fork)();
}
