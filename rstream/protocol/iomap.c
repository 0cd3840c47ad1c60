#include "rstream/protocol/iomap.h"

#include <errno.h>

static bool is_range(uint64_t offset, uint64_t size)
{
	return size && size <= INT64_MAX && offset <= INT64_MAX - size;
}

bool iomap_request_is_valid(const struct iomap_request *request)
{
	return !request->zero && request->length <= IOMAP_LONGEST_WRITE && is_range(request->offset, request->length);
}

bool iomap_reply_is_valid(const struct iomap_reply *reply, uint32_t length)
{
	if (reply->outcome == IOMAP_PLACED)
		return reply->placed == length;
	return reply->outcome < IOMAP_OUTCOMES && reply->placed < length;
}

bool iomap_tokens_match(const uint8_t *first, const uint8_t *second)
{
	volatile uint8_t difference = 0;

	for (int i = 0; i < IOMAP_TOKEN_SIZE; i++)
		difference |= first[i] ^ second[i];
	return !difference;
}

int iomap_admit(const struct iomap_regions *regions, const struct iomap_region *region, unsigned limit)
{
	unsigned writable = 0;

	if (!region->memory || !is_range(region->offset, region->size) ||
	    region->size > UINTPTR_MAX - (uintptr_t)region->memory)
		return -EINVAL;
	if (!region->writable)
		return 0;
	for (size_t i = 0; i < regions->count; i++) {
		const struct iomap_region *other = &regions->items[i];

		if (other->writable && other->offset < region->offset + region->size &&
		    region->offset < other->offset + other->size)
			return -EEXIST;
		writable += other->writable;
	}
	return writable < limit ? 0 : -ENOMEM;
}

char *iomap_locate(const struct iomap_regions *regions, uint64_t offset, size_t *length)
{
	for (size_t i = 0; i < regions->count; i++) {
		const struct iomap_region *region = &regions->items[i];
		uint64_t within = offset - region->offset;

		if (region->writable && within < region->size) {
			*length = least(*length, region->size - within);
			return region->memory + within;
		}
	}
	return NULL;
}

bool iomap_remove(struct iomap_regions *regions, const void *memory, size_t size)
{
	size_t before = regions->count;

	/* All that match, so that the program may free the memory after one call. */
	for (size_t i = before; i-- > 0;)
		if (regions->items[i].memory == memory && regions->items[i].size == size)
			regions->items[i] = regions->items[--regions->count];
	return regions->count < before;
}
