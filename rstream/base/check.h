/* What only a build with --enable-checks has: assertions, which print their place and abort, and the test hooks. */
#pragma once

#ifdef FABSOCK_CHECKS
#include <assert.h>
#define CHECKED_BUILD 1
#define check(condition) assert(condition)
#else
#define CHECKED_BUILD 0
#define check(condition) ((void)sizeof(condition))
#endif
