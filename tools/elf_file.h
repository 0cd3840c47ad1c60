/* Reads a program or a library from its file, which may be damaged in any way. */
#pragma once

#include <elf.h>
#include <limits.h>
#include <stdbool.h>
#include <sys/stat.h>

struct elf_file {
	int fd;
	struct stat status;
	Elf64_Ehdr header;
};

/* False unless it is a regular file that begins as an ELF file does. */
bool elf_file_open(struct elf_file *file, const char *path);
void elf_file_close(struct elf_file *file);

/* The rest is for 64-bit files. This one is false for a file that names no loader. */
bool elf_file_interpreter(const struct elf_file *file, char path[PATH_MAX]);
bool elf_file_is_go(const struct elf_file *file);
/* What the library's scan would say of it, were it loaded with the program under this file name. */
bool elf_file_passes_libc_by(const struct elf_file *file, const char *file_name);
