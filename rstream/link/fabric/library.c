#include "rstream/link/fabric/library.h"

#include <string.h>

bool library_store_address(const struct library *library, const union address *address, void **field, size_t *length)
{
	void *copy = library->calloc(1, address_length(address));

	if (!copy)
		return false;
	library->free(*field);
	*length = address_length(address);
	*field = memcpy(copy, address, *length);
	return true;
}
