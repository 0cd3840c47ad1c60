/* Forks at awkward moments, and what the child inherits. */
#include "tests/legacy/scenario.h"
