#include "rewrite/launcher/layout.h"

#include <stddef.h>
#include <string.h>

static const uint64_t HIGHEST_ADDRESS = UINT64_C(1) << 46;

static const char DAMAGED[] = "has damaged or unusual ELF headers";

static bool fits(const Elf64_Phdr *segment, uint64_t lowest, uint64_t file_size)
{
	return segment->p_vaddr >= lowest && segment->p_vaddr < HIGHEST_ADDRESS && segment->p_memsz < HIGHEST_ADDRESS &&
	       segment->p_filesz && segment->p_filesz <= segment->p_memsz && segment->p_offset <= file_size &&
	       segment->p_filesz <= file_size - segment->p_offset &&
	       segment->p_offset % LAYOUT_PAGE == segment->p_vaddr % LAYOUT_PAGE && segment->p_flags & PF_R &&
	       (segment->p_flags & PF_W || segment->p_filesz == segment->p_memsz);
}

const char *layout_fault(const struct layout *layout, uint64_t file_size)
{
	const Elf64_Ehdr *header = &layout->header;
	uint64_t lowest = LAYOUT_PAGE;
	bool has_entry = false;

	if (memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 || header->e_ident[EI_CLASS] != ELFCLASS64 ||
	    header->e_machine != EM_X86_64)
		return "is no x86-64 program";
	if (header->e_phoff != offsetof(struct layout, segments) || header->e_phentsize != sizeof(Elf64_Phdr) ||
	    header->e_phnum > LAYOUT_MOST_SEGMENTS)
		return DAMAGED;
	for (const Elf64_Phdr *segment = layout->segments; segment < layout->segments + header->e_phnum; segment++) {
		if (segment->p_type == PT_INTERP || segment->p_type == PT_TLS || segment->p_type == PT_DYNAMIC)
			return "is statically linked with a libc of its own";
		if (segment->p_type != PT_LOAD)
			continue;
		if (!fits(segment, lowest, file_size))
			return DAMAGED;
		lowest = (segment->p_vaddr + segment->p_memsz + LAYOUT_PAGE - 1) / LAYOUT_PAGE * LAYOUT_PAGE;
		has_entry |= segment->p_flags & PF_X && header->e_entry - segment->p_vaddr < segment->p_filesz;
	}
	return header->e_type == ET_EXEC && has_entry ? NULL : DAMAGED;
}
