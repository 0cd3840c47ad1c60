/* Two ways through the world of the current scenario. Neither returns if anything goes wrong there. */
#pragma once

#include "tests/model/session/world.h"

/* Visits every state within the scenario's bounds, and returns how many there are. */
uint64_t search_all(void);
/* Follows one run to its end. Some moves are far likelier than others, and which they are changes from run to run. */
void search_one_run(void);
/* The same numbers in every run of the test. */
unsigned search_random(unsigned below);
