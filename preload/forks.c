/* Keeps the library's fork handlers innermost, even where another library's constructor runs before ours. */
#include "preload/preload.h"

#include "preload/scan.h"

/*
 * glibc's pthread_atfork is linked into its caller, and goes on to __register_atfork. ThreadSanitizer calls it before
 * it can run instrumented code, so its build goes without.
 */
#ifndef __GLIBC__
HOOK(int, pthread_atfork, void (*prepare)(void), void (*parent)(void), void (*child)(void))
{
	process_watch_forks();
	return NEXT(pthread_atfork)(prepare, parent, child);
}
#elif !defined(__SANITIZE_THREAD__)
HOOK(int, __register_atfork, void (*prepare)(void), void (*parent)(void), void (*child)(void), void *module)
{
	process_watch_forks();
	return NEXT(__register_atfork)(prepare, parent, child, module);
}
#endif

HOOK(pid_t, fork, void)
{
	scan_expect_fork();
	process_expect_fork();
	return NEXT(fork)();
}
