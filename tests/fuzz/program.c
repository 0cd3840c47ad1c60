/* Whatever a program's file holds, the launcher and the rewriter read only within it, and plan only sound patches. */
#include "rewrite/go/sites.h"
#include "rewrite/launcher/layout.h"
#include "rewrite/sites.h"
#include "tests/fuzz/fuzz.h"

/* A word of the input with this top half is an offset in it, and is relocated as the loader would. */
static const uint64_t POINTER = UINT64_C(0x504f494e) << 32;

static void check_layout(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	struct layout layout;
	uint64_t end = 0;

	fuzz_take(&input, &layout, sizeof layout);
	/* A seed that began so would pass for a program without its source. */
	memcpy(layout.header.e_ident, ELFMAG, SELFMAG);
	if (layout_fault(&layout, size))
		return;
	for (const Elf64_Phdr *segment = layout.segments; segment < layout.segments + layout.header.e_phnum;
	     segment++) {
		if (segment->p_type != PT_LOAD)
			continue;
		fuzz_check(segment->p_filesz <= size && segment->p_offset <= size - segment->p_filesz);
		fuzz_check(segment->p_vaddr / LAYOUT_PAGE * LAYOUT_PAGE >= end);
		end = segment->p_vaddr + segment->p_memsz;
		fuzz_check(end > segment->p_vaddr);
	}
}

static bool overlap(const uint8_t *one, size_t one_size, const uint8_t *other, size_t other_size)
{
	return one < other + other_size && other < one + one_size;
}

static void check_plan(struct plan *plan, struct code code)
{
	for (size_t i = 0; i < plan->count; i++) {
		const struct patch *patch = &plan->patches[i];
		ptrdiff_t hop = patch->place + (patch->kind == PATCH_IN_INSTRUCTION) - (patch->site + SYSCALL_SIZE);

		fuzz_check(patch->place >= code.start && patch->place + patch->size <= code.end);
		fuzz_check(!memcmp(patch->site, "\x0f\x05", SYSCALL_SIZE) && hop == (int8_t)hop);
		fuzz_check(patch->size >= JUMP_SIZE + (patch->kind == PATCH_IN_INSTRUCTION) &&
			   patch->size < JUMP_SIZE + LONGEST_INSTRUCTION);
		for (const struct patch *other = plan->patches; other < plan->patches + plan->count; other++) {
			fuzz_check(!overlap(patch->place, patch->size, other->site, SYSCALL_SIZE));
			fuzz_check(other == patch || !overlap(patch->place, patch->size, other->place, other->size));
		}
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint64_t *words = aligned_alloc(16, size / 16 * 16 ?: 16);
	Elf64_Phdr segment = { .p_type = PT_LOAD, .p_flags = PF_R | PF_W | PF_X, .p_filesz = size / 16 * 16 };
	struct dl_phdr_info image = { .dlpi_addr = (uintptr_t)words, .dlpi_phdr = &segment, .dlpi_phnum = 1 };
	struct code code = { data, data + size };
	struct plan plan = { 0 };
	struct go_tables tables;

	check_layout(data, size);
	memcpy(words, data, segment.p_filesz);
	for (size_t i = 0; i < segment.p_filesz / sizeof *words; i++)
		if ((words[i] ^ POINTER) <= UINT32_MAX)
			words[i] = image.dlpi_addr + (words[i] ^ POINTER);

	bool is_go = go_tables_find(&tables, &image) == GO_FOUND;

	if (!(is_go ? go_sites_plan(&plan, &tables) : sites_plan(&plan, code)))
		check_plan(&plan, is_go ? tables.text : code);
	plan_free(&plan);
	free(words);
	return 0;
}
