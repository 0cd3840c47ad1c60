/* What the library checks against the kernel's counters. */
#include "tests/legacy/scenario.h"
