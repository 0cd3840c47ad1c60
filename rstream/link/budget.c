#include "rstream/link/budget.h"

#include "rstream/base/space.h"

_Atomic uint64_t budget_used;

bool budget_take_private(uint64_t bytes, size_t mapped)
{
	if (!budget_take(bytes))
		return false;
	if (space_take(mapped, SPACE_PRIVATE))
		return true;
	budget_give(bytes);
	return false;
}

void budget_give_private(uint64_t bytes, size_t mapped)
{
	budget_give(bytes);
	space_give(mapped, SPACE_PRIVATE);
}
