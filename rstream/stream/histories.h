/* The histories (eagerness.h) of the services that this process has lately connected to, or accepted for. */
#pragma once

#include "rstream/base/tuple.h"
#include "rstream/stream/eagerness.h"

/* Returns it locked. Another service's may have had to make room. */
struct history *histories_lock(const struct tuple *tuple, bool connector);
void histories_unlock(void);
void histories_forget(void);
