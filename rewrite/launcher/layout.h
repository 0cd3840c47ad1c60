/* Checks the headers of a static program, whose file may be damaged in any way. Pure. */
#pragma once

#include <elf.h>
#include <stdbool.h>
#include <stdint.h>

enum { LAYOUT_MOST_SEGMENTS = 32, LAYOUT_PAGE = 4096 };

/* How the file begins. Go's linker puts the segments right after the header. */
struct layout {
	Elf64_Ehdr header;
	Elf64_Phdr segments[LAYOUT_MOST_SEGMENTS];
};

/*
 * NULL if it is a static x86-64 program without a libc, whose segments lie within the file and apart from one another.
 * Otherwise what is wrong, as the rest of a sentence about the program.
 */
const char *layout_fault(const struct layout *layout, uint64_t file_size);
