/* Assertions, which only a build with --enable-checks has. A failed one prints its place and aborts. */
#pragma once

#ifdef FABSOCK_CHECKS
#include <assert.h>
#define check(condition) assert(condition)
#else
#define check(condition) ((void)sizeof(condition))
#endif
