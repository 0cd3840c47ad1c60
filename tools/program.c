#include "tools/program.h"

#include <elf.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "tools/command.h"

static bool search_path(const char *name, char path[PATH_MAX])
{
	struct stat file;

	if (strchr(name, '/'))
		return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX;
	for (const char *folder = getenv("PATH") ?: "/bin:/usr/bin";; folder++) {
		int length = strcspn(folder, ":");

		if (snprintf(path, PATH_MAX, "%.*s%s%s", length, folder, length ? "/" : "", name) < PATH_MAX &&
		    !stat(path, &file) && S_ISREG(file.st_mode) && !access(path, X_OK))
			return true;
		folder += length;
		if (!*folder)
			return false;
	}
}

static bool read_at(int fd, void *buffer, size_t size, uint64_t offset)
{
	return pread(fd, buffer, size, offset) == (ssize_t)size;
}

static bool has_interpreter(int fd, const Elf64_Ehdr *header)
{
	Elf64_Phdr segment;

	for (unsigned index = 0; index < header->e_phnum; index++)
		if (read_at(fd, &segment, sizeof(segment), header->e_phoff + index * sizeof(segment)) &&
		    segment.p_type == PT_INTERP)
			return true;
	return false;
}

static bool is_go(int fd, const Elf64_Ehdr *header)
{
	static const char marker[] = ".go.buildinfo";
	Elf64_Shdr names, section;
	char name[sizeof(marker)];

	if (!read_at(fd, &names, sizeof(names), header->e_shoff + header->e_shstrndx * sizeof(names)))
		return false;
	for (unsigned index = 0; index < header->e_shnum; index++)
		if (read_at(fd, &section, sizeof(section), header->e_shoff + index * sizeof(section)) &&
		    read_at(fd, name, sizeof(name), names.sh_offset + section.sh_name) &&
		    memcmp(name, marker, sizeof(marker)) == 0)
			return true;
	return false;
}

static const char *format_obstacle(int fd)
{
	Elf64_Ehdr header;

	if (!read_at(fd, &header, sizeof(header), 0) || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
		return NULL;
	if (header.e_ident[EI_CLASS] != ELFCLASS64)
		return "is a 32-bit program, which cannot load fabsock";
	if (is_go(fd, &header))
		return "is a Go program, which makes its system calls without libc";
	return has_interpreter(fd, &header) ? NULL : "is statically linked, so it cannot load fabsock";
}

const char *program_obstacle(const char *name)
{
	char path[PATH_MAX];
	struct stat file;

	if (!search_path(name, path) || stat(path, &file) || !S_ISREG(file.st_mode))
		return NULL;
	if (file.st_mode & S_ISUID && file.st_uid != getuid())
		return "is setuid, so the loader ignores LD_PRELOAD";
	if (file.st_mode & S_ISGID && file.st_gid != getgid())
		return "is setgid, so the loader ignores LD_PRELOAD";
	if (getuid() && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities, so the loader ignores LD_PRELOAD";
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return NULL;
	const char *obstacle = format_obstacle(fd);

	close(fd);
	return obstacle;
}

bool program_is_go(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	Elf64_Ehdr header;
	bool go = read_at(fd, &header, sizeof(header), 0) && is_go(fd, &header);

	if (fd >= 0)
		close(fd);
	return go;
}
