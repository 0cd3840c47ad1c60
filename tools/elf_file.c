#include "tools/elf_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/common.h"
#include "scan/object.h"

/* Far more than any linker makes. They bound the work on a damaged file. */
enum { MOST_SEGMENTS = 256, MOST_DYNAMIC_ENTRIES = 4096, MOST_CODE = 1 << 30 };

static bool read_at(const struct elf_file *file, void *buffer, size_t size, uint64_t offset)
{
	return pread(file->fd, buffer, size, offset) == (ssize_t)size;
}

static void read_text(const struct elf_file *file, char text[PATH_MAX], uint64_t offset)
{
	ssize_t length = pread(file->fd, text, PATH_MAX - 1, offset);

	text[length < 0 ? 0 : length] = '\0';
}

bool elf_file_open(struct elf_file *file, const char *path)
{
	/* Opening a device may act on it. */
	if (stat(path, &file->status) || !S_ISREG(file->status.st_mode))
		return false;
	file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	if (file->fd < 0)
		return false;
	if (read_at(file, &file->header, sizeof(file->header), 0) && !memcmp(file->header.e_ident, ELFMAG, SELFMAG))
		return true;
	elf_file_close(file);
	return false;
}

void elf_file_close(struct elf_file *file)
{
	close(file->fd);
}

static bool read_segment(const struct elf_file *file, unsigned index, Elf64_Phdr *segment)
{
	return index < least(file->header.e_phnum, MOST_SEGMENTS) &&
	       read_at(file, segment, sizeof(*segment), file->header.e_phoff + index * sizeof(*segment));
}

/* Zeroed if there is none. */
static Elf64_Phdr find_segment(const struct elf_file *file, Elf64_Word type)
{
	Elf64_Phdr segment;

	for (unsigned index = 0; read_segment(file, index, &segment); index++)
		if (segment.p_type == type)
			return segment;
	return (Elf64_Phdr){ 0 };
}

bool elf_file_interpreter(const struct elf_file *file, char path[PATH_MAX])
{
	Elf64_Phdr segment = find_segment(file, PT_INTERP);

	if (segment.p_type)
		read_text(file, path, segment.p_offset);
	return segment.p_type;
}

static bool read_section(const struct elf_file *file, unsigned index, Elf64_Shdr *section)
{
	return index < file->header.e_shnum &&
	       read_at(file, section, sizeof(*section), file->header.e_shoff + index * sizeof(*section));
}

bool elf_file_is_go(const struct elf_file *file)
{
	static const char marker[] = ".go.buildinfo";
	Elf64_Shdr names, section;
	char name[sizeof(marker)];

	if (!read_section(file, file->header.e_shstrndx, &names))
		return false;
	for (unsigned index = 0; read_section(file, index, &section); index++)
		if (read_at(file, name, sizeof(name), names.sh_offset + section.sh_name) &&
		    memcmp(name, marker, sizeof(marker)) == 0)
			return true;
	return false;
}

/* 0 if it has no such entry. */
static uint64_t dynamic_value(const struct elf_file *file, Elf64_Sxword tag)
{
	Elf64_Phdr segment = find_segment(file, PT_DYNAMIC);
	Elf64_Dyn entries[MOST_DYNAMIC_ENTRIES];
	size_t count = least(segment.p_filesz / sizeof(*entries), ARRAY_LENGTH(entries));

	if (!read_at(file, entries, count * sizeof(*entries), segment.p_offset))
		return 0;
	for (size_t index = 0; index < count && entries[index].d_tag != DT_NULL; index++)
		if (entries[index].d_tag == tag)
			return entries[index].d_un.d_val;
	return 0;
}

static bool is_trusted(const struct elf_file *file, const char *file_name)
{
	uint64_t offset = dynamic_value(file, DT_SONAME), address = dynamic_value(file, DT_STRTAB) + offset;
	char soname[PATH_MAX] = "";
	Elf64_Phdr segment;

	for (unsigned index = 0; offset && read_segment(file, index, &segment); index++)
		if (segment.p_type == PT_LOAD && address - segment.p_vaddr < segment.p_filesz)
			read_text(file, soname, segment.p_offset + address - segment.p_vaddr);
	return object_name_is_trusted(*soname ? soname : file_name, true);
}

/* The bytes are copied, as a mapped file that shrinks would end this process. */
static bool segment_passes_libc_by(const struct elf_file *file, const Elf64_Phdr *segment)
{
	uint8_t *bytes = malloc(segment->p_filesz ?: 1);
	struct code_segment code = { .bytes = bytes,
				     .size = segment->p_filesz,
				     .fini = dynamic_value(file, DT_FINI) - segment->p_vaddr,
				     .unwind = find_segment(file, PT_GNU_EH_FRAME).p_vaddr - segment->p_vaddr };
	bool passes = !bytes || !read_at(file, bytes, code.size, segment->p_offset) || code_passes_libc_by(&code);

	free(bytes);
	return passes;
}

bool elf_file_passes_libc_by(const struct elf_file *file, const char *file_name)
{
	uint64_t room = least(file->status.st_size, MOST_CODE);
	Elf64_Phdr segment;

	if (is_trusted(file, file_name))
		return false;
	for (unsigned index = 0; read_segment(file, index, &segment); index++) {
		if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_X))
			continue;
		if (segment.p_filesz > room || segment_passes_libc_by(file, &segment))
			return true;
		room -= segment.p_filesz;
	}
	return false;
}
