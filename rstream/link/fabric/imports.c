#include "rstream/link/fabric/imports.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct import_edit {
	const struct link_map *object;
	const struct import *imports;
	size_t count;
	uintptr_t page_size;
	uintptr_t sealed_start, sealed_end; /* the pages that became read-only after relocation */
};

static uintptr_t dynamic_value(const struct link_map *object, int tag)
{
	for (const ElfW(Dyn) *entry = object->l_ld; entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry->d_un.d_val;
	return 0;
}

/* The dynamic linker adds the load address in place, unless the section is read-only. */
static const void *dynamic_table(const struct link_map *object, int tag)
{
	uintptr_t address = dynamic_value(object, tag);

	return (const void *)(address < object->l_addr ? address + object->l_addr : address);
}

static int find_sealed_pages(struct dl_phdr_info *info, size_t size, void *argument)
{
	struct import_edit *edit = argument;

	(void)size;
	if (info->dlpi_name != edit->object->l_name)
		return 0;
	for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
		if (header->p_type != PT_GNU_RELRO)
			continue;
		edit->sealed_start = (info->dlpi_addr + header->p_vaddr) & -edit->page_size;
		edit->sealed_end = (info->dlpi_addr + header->p_vaddr + header->p_memsz) & -edit->page_size;
	}
	return 1;
}

static void write_slot(const struct import_edit *edit, uintptr_t slot, void *function)
{
	void *page = (void *)(slot & -edit->page_size);
	bool sealed = slot >= edit->sealed_start && slot < edit->sealed_end;

	if (sealed && mprotect(page, edit->page_size, PROT_READ | PROT_WRITE))
		return;
	__atomic_store_n((void **)slot, function, __ATOMIC_RELEASE);
	if (sealed)
		mprotect(page, edit->page_size, PROT_READ);
}

static bool is_function_slot(const ElfW(Rela) * relocation)
{
	unsigned type = ELF64_R_TYPE(relocation->r_info);

#ifdef __x86_64__
	return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
#else
	return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
#endif
}

static void edit_table(const struct import_edit *edit, int table_tag, int size_tag)
{
	const ElfW(Sym) *symbols = dynamic_table(edit->object, DT_SYMTAB);
	const char *names = dynamic_table(edit->object, DT_STRTAB);
	const ElfW(Rela) *relocation = dynamic_table(edit->object, table_tag);

	for (size_t left = dynamic_value(edit->object, size_tag) / sizeof *relocation; left; left--, relocation++) {
		if (!is_function_slot(relocation))
			continue;

		const char *name = names + symbols[ELF64_R_SYM(relocation->r_info)].st_name;

		for (const struct import *import = edit->imports; import < edit->imports + edit->count; import++)
			if (!strcmp(name, import->name))
				write_slot(edit, edit->object->l_addr + relocation->r_offset, import->replacement);
	}
}

void imports_replace(const struct link_map *object, const struct import *imports, size_t count)
{
	struct import_edit edit = { .object = object, .imports = imports, .count = count, .page_size = getpagesize() };

	if (!dl_iterate_phdr(find_sealed_pages, &edit))
		return;
	edit_table(&edit, DT_JMPREL, DT_PLTRELSZ);
	edit_table(&edit, DT_RELA, DT_RELASZ);
}
