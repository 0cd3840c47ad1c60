/* What is left in a process's memory. */
#include "tests/legacy/scenario.h"
