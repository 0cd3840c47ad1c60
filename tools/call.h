/* Calls the service threads of processes, so that they look at their switch and bring their rows up to date. */
#pragma once

#include "tools/process.h"

/* Does not wait for them. A thread that cannot be reached looks at the switch within some seconds. */
void call_processes(const struct process *processes, size_t count);
