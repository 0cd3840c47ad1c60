/* The program's buffers, corks and timeouts, as the kernel treats them. */
#include "tests/legacy/scenario.h"
