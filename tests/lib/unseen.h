/*
 * sys() for a test program that runs under the preload. A system call instruction in the program's own code would keep
 * it on the kernel, so this one is made at run time, as a JIT compiler's are, and no scan finds it.
 */
#pragma once

#include "rstream/base/sys.h"

extern long (*unseen_call)(long a, long b, long c, long d, long e, long f, long number);

#ifndef __clang_analyzer__
#undef SYS_PADDED
#define SYS_PADDED(number, a, b, c, d, e, f, ...)                                                                      \
	unseen_call((long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f), number)
#endif
