/* What the library must leave as it is in a program: signals, clocks, memory. */
#include "tests/legacy/scenario.h"
