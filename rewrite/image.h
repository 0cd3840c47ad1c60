/* A loaded object's memory. Any address that was read from it is checked here before it is followed. */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

/* A range of machine code. */
struct code {
	const uint8_t *start, *end;
};

static inline const Elf64_Phdr *image_end(const struct dl_phdr_info *image)
{
	return image->dlpi_phdr + image->dlpi_phnum;
}

/* Whether these bytes come from the file, in one readable segment that has these flags too. */
static inline bool image_holds(const struct dl_phdr_info *image, const void *bytes, uint64_t size, Elf64_Word flags)
{
	for (const Elf64_Phdr *segment = image->dlpi_phdr; segment < image_end(image); segment++) {
		uint64_t offset = (uintptr_t)bytes - image->dlpi_addr - segment->p_vaddr;

		if (segment->p_type == PT_LOAD && !(~segment->p_flags & (flags | PF_R)) &&
		    offset <= segment->p_filesz && size <= segment->p_filesz - offset)
			return true;
	}
	return false;
}
