/* The memory of all of this process's links, which FABSOCK_MEMORY limits. Any thread. */
#pragma once

#include "rstream/base/settings.h"

extern _Atomic uint64_t budget_used;

/* For private memory, of which `mapped` bytes also count against the process's limits (rstream/base/space.h). */
bool budget_take_private(uint64_t bytes, size_t mapped);
void budget_give_private(uint64_t bytes, size_t mapped);

static inline void budget_give(uint64_t bytes)
{
	budget_used -= bytes;
}

static inline bool budget_take(uint64_t bytes)
{
	if (atomic_fetch_add(&budget_used, bytes) + bytes <= settings.memory)
		return true;
	budget_give(bytes);
	return false;
}
