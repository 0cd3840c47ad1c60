/* Tries something out in a copy of the process, where a seccomp filter can kill nothing that matters. */
#pragma once

#include "rstream/base/common.h"

/* Whether the process is under a filter. */
bool trial_is_needed(void);
/* Whether `attempt` returned in the copy, which has only the calling thread and no descriptor. It may take seconds. */
bool trial_survives(void (*attempt)(const void *argument), const void *argument);
