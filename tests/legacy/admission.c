/* Who is taken for the other end of a connection. */
#include "tests/legacy/scenario.h"
