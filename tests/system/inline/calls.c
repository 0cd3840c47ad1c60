/* A library that makes the system call NUMBER without libc. With no NUMBER, its caller chooses. */
#include <stdlib.h>

#include "rstream/base/sys.h"

#ifndef NUMBER
#define NUMBER number
#endif

long call(long a, long b, long c, long d, long number);

long call(long a, long b, long c, long d, long number)
{
	(void)number;
	return sys_call(NUMBER, a, b, c, d, 0, 0);
}

#ifdef GREET
__attribute__((constructor)) static void greet(void)
{
	sys(write, strtol(getenv("GREETED_FD") ?: "-1", NULL, 10), "B", 1);
}
#endif
