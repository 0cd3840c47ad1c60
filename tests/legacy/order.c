/* The order and the edges of events. */
#include "tests/legacy/scenario.h"
