/* Calls that go round the dynamic linker's usual order. */
#include "tests/legacy/scenario.h"
