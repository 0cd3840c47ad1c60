#include "rewrite/go/tables.h"

#include <string.h>

enum { BUILD_ALIGNMENT = 16, INLINE_STRINGS = 2, LARGEST_HEADER = 128 };

static const uint32_t MAGIC_1_18 = 0xfffffff0, MAGIC_1_20 = 0xfffffff1;

struct go_build {
	char mark[14];
	uint8_t pointer_size, flags;
	uint8_t unused[16];
	uint8_t version_size;
	char version[7]; /* "go1.19", and a byte more */
};

struct go_slice {
	const void *items;
	uint64_t count, capacity;
};

/* How runtime.moduledata begins. */
struct go_module {
	const struct go_header *header;
	struct go_slice names, units, files, values, records, entries;
	uint64_t buckets, lowest, highest;
	const uint8_t *text, *text_end;
};

struct go_header {
	uint32_t magic;
	uint8_t zeros[2], instruction_unit, pointer_size;
	uint64_t count;
};

struct go_entry {
	uint32_t code, record; /* offsets */
};

struct go_record {
	uint32_t code, name;
};

typedef bool matcher(const void *candidate, const struct dl_phdr_info *image);

static const void *find_in_data(const struct dl_phdr_info *image, size_t size, size_t alignment, matcher *matches)
{
	for (const Elf64_Phdr *segment = image->dlpi_phdr; segment < image_end(image); segment++) {
		uintptr_t start = image->dlpi_addr + segment->p_vaddr;

		if (segment->p_type != PT_LOAD || ~segment->p_flags & (PF_R | PF_W))
			continue;
		for (size_t at = -start % alignment; at + size <= segment->p_filesz; at += alignment)
			if (matches((const void *)(start + at), image))
				return (const void *)(start + at);
	}
	return NULL;
}

static bool is_build(const void *candidate, const struct dl_phdr_info *image)
{
	const struct go_build *build = candidate;

	(void)image;
	return build->mark[0] == GO_BUILD_MARK[0] && !memcmp(build->mark, GO_BUILD_MARK, sizeof build->mark);
}

static bool is_digit(char letter)
{
	return letter >= '0' && letter <= '9';
}

static bool is_known_release(const struct go_build *build)
{
	const char *minor = build->version + strlen("go1.");
	int release = (minor[0] - '0') * 10 + minor[1] - '0';

	return build->flags & INLINE_STRINGS && !memcmp(build->version, "go1.", strlen("go1.")) && is_digit(minor[0]) &&
	       is_digit(minor[1]) && (build->version_size == strlen("go1.19") || !is_digit(minor[2])) &&
	       release >= GO_OLDEST && release <= GO_NEWEST;
}

/* The names follow the header. That is asked first, as following each pointer in the data would be slow. */
static bool is_module(const void *candidate, const struct dl_phdr_info *image)
{
	const struct go_module *module = candidate;
	const struct go_header *header = module->header;

	return (uintptr_t)module->names.items - (uintptr_t)header - sizeof *header < LARGEST_HEADER &&
	       module->names.count == module->names.capacity && (uintptr_t)header % _Alignof(struct go_header) == 0 &&
	       image_holds(image, header, sizeof *header, 0) &&
	       (header->magic == MAGIC_1_18 || header->magic == MAGIC_1_20) && header->instruction_unit == 1 &&
	       header->pointer_size == sizeof(void *);
}

static bool holds_slice(const struct dl_phdr_info *image, struct go_slice slice, size_t item_size)
{
	return slice.count <= UINT32_MAX && image_holds(image, slice.items, slice.count * item_size, 0);
}

static bool is_sound(const struct go_module *module, const struct dl_phdr_info *image)
{
	return holds_slice(image, module->names, 1) && holds_slice(image, module->records, 1) &&
	       holds_slice(image, module->entries, sizeof(struct go_entry)) &&
	       (uintptr_t)module->entries.items % _Alignof(struct go_entry) == 0 && module->entries.count > 1 &&
	       module->entries.count - 1 == module->header->count &&
	       image_holds(image, module->text, (uintptr_t)module->text_end - (uintptr_t)module->text, PF_X);
}

enum go_verdict go_tables_find(struct go_tables *tables, const struct dl_phdr_info *image)
{
	const struct go_build *build = find_in_data(image, sizeof *build, BUILD_ALIGNMENT, is_build);

	if (!build)
		return GO_ABSENT;

	const struct go_module *module = find_in_data(image, sizeof *module, _Alignof(struct go_module), is_module);

	if (!is_known_release(build) || !module || !is_sound(module, image))
		return GO_UNKNOWN;
	*tables = (struct go_tables){ .text = { module->text, module->text_end },
				      .entries = module->entries.items,
				      .count = module->header->count,
				      .records = module->records.items,
				      .records_size = module->records.count,
				      .names = module->names.items,
				      .names_size = module->names.count };
	return GO_FOUND;
}

static const char *name_of(const struct go_tables *tables, const struct go_entry *entry)
{
	struct go_record record;

	if (entry->record + sizeof record > tables->records_size)
		return NULL;
	memcpy(&record, tables->records + entry->record, sizeof record);
	if (record.code != entry->code || record.name >= tables->names_size ||
	    !memchr(tables->names + record.name, '\0', tables->names_size - record.name))
		return NULL;
	return tables->names + record.name;
}

bool go_tables_function(const struct go_tables *tables, const uint8_t *address, struct go_function *function)
{
	size_t offset = address - tables->text.start, low = 0;

	for (size_t high = tables->count; high - low > 1;) {
		size_t middle = (low + high) / 2;

		*(tables->entries[middle].code <= offset ? &low : &high) = middle;
	}

	const struct go_entry *entry = &tables->entries[low];

	if (offset < entry[0].code || offset >= entry[1].code || entry[1].code > tables->text.end - tables->text.start)
		return false;
	*function = (struct go_function){ { tables->text.start + entry[0].code, tables->text.start + entry[1].code },
					  name_of(tables, entry) };
	return function->name;
}
