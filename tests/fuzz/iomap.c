/* Whatever is mapped, unmapped and requested, a peer reaches the bytes that are mapped for it and no others. */
#include "rstream/protocol/iomap.h"
#include "tests/fuzz/fuzz.h"

enum { SLOTS = 8, SLOT_SIZE = 256, LIMIT = 6 };

static char memory[SLOTS][SLOT_SIZE];
static struct iomap_region model[SLOTS]; /* a size of 0 when the slot is not mapped */

static void map(struct iomap_regions *regions, unsigned slot, struct fuzz_input *input)
{
	struct iomap_region region = { memory[slot], 0, 0, fuzz_byte(input) & 1 };

	fuzz_take(input, &region.offset, sizeof region.offset);
	region.size = fuzz_byte(input);
	fuzz_check(iomap_remove(regions, memory[slot], model[slot].size) == !!model[slot].size);
	model[slot] = (struct iomap_region){ 0 };
	if (!iomap_admit(regions, &region, LIMIT))
		regions->items[regions->count++] = model[slot] = region;
}

static void request(const struct iomap_regions *regions, struct fuzz_input *input)
{
	struct iomap_request asked;
	struct iomap_reply reply;
	unsigned found = 0;

	fuzz_take(input, &asked, sizeof asked);
	fuzz_take(input, &reply, sizeof reply);
	if (!iomap_request_is_valid(&asked))
		return;
	fuzz_check(asked.length && asked.offset + asked.length > asked.offset);
	if (iomap_reply_is_valid(&reply, asked.length))
		fuzz_check(reply.placed <= asked.length && (reply.placed || reply.outcome));
	size_t length = asked.length;
	char *place = iomap_locate(regions, asked.offset, &length);

	for (const struct iomap_region *region = model; region < model + SLOTS; region++) {
		if (!region->writable || asked.offset < region->offset || asked.offset >= region->offset + region->size)
			continue;
		found++;
		fuzz_check(place == region->memory + (asked.offset - region->offset));
		fuzz_check(length && length <= asked.length && place + length <= region->memory + region->size);
	}
	fuzz_check(found == !!place);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	struct iomap_region items[SLOTS];
	struct iomap_regions regions = { items, 0 };

	memset(model, 0, sizeof model);
	while (input.size) {
		unsigned choice = fuzz_byte(&input) % (2 * SLOTS);

		if (choice < SLOTS)
			map(&regions, choice, &input);
		else
			request(&regions, &input);
	}
	return 0;
}
