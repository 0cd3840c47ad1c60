/* A descriptor changes under another thread. */
#include "tests/legacy/scenario.h"
