/* What a thread's sends and waits cost it, in the governor's units. Its next write on a trunk is charged with that. */
#pragma once

#include "rstream/policy/governor.h"

void toll_add(unsigned toll);
/* Another process had the core for this long. Spinning is as dear as a turn while that one waits for it again. */
void toll_add_absence(uint64_t time);
void toll_charge_write(struct effort *effort);
