#include "tools/program.h"

#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "rewrite/launcher/request.h"
#include "tools/command.h"
#include "tools/elf_file.h"
#include "tools/process.h"
#include "tools/tree.h"

static const struct {
	const char *name, *words, *remedy;
} obstacles[OBSTACLE_COUNT] = {
	[OBSTACLE_GO] = { "go", "is a Go program, which passes libc by and so needs --rewrite",
			  "start it with fabsock run --rewrite" },
	[OBSTACLE_STATIC] = { "static", "is statically linked, so it cannot load fabsock",
			      "use a dynamically linked build, or leave it on kernel TCP" },
	[OBSTACLE_MUSL] = { "musl", "is linked with musl, so it cannot load a fabsock that was built for glibc",
			    "preload a fabsock that was built for musl; see install.md" },
	[OBSTACLE_32_BIT] = { "32-bit", "is a 32-bit program, which cannot load fabsock",
			      "use a 64-bit build, or leave it on kernel TCP" },
	[OBSTACLE_SETUID] = { "setuid", "got privileges as it started, so the loader ignores LD_PRELOAD",
			      "remove its setuid or setgid bit or file capabilities, and have the service manager "
			      "grant those" },
	[OBSTACLE_INLINE] = { "inline", "makes system calls without libc",
			      "start it with fabsock run --rewrite, or set FABSOCK_REWRITE=1" },
};

const char *obstacle_name(enum obstacle obstacle)
{
	return obstacles[obstacle].name;
}

const char *obstacle_words(enum obstacle obstacle)
{
	return obstacles[obstacle].words;
}

const char *obstacle_remedy(enum obstacle obstacle)
{
	return obstacles[obstacle].remedy;
}

bool program_find(const char *name, char path[PATH_MAX])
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

static enum obstacle format_obstacle(const struct elf_file *file)
{
	char interpreter[PATH_MAX];

	if (file->header.e_ident[EI_CLASS] != ELFCLASS64)
		return OBSTACLE_32_BIT;
	if (elf_file_is_go(file))
		return OBSTACLE_GO;
	if (!elf_file_interpreter(file, interpreter))
		return OBSTACLE_STATIC;
#ifdef __GLIBC__
	if (strstr(interpreter, "/ld-musl-"))
		return OBSTACLE_MUSL;
#endif
	return OBSTACLE_NONE;
}

static enum obstacle file_obstacle(const char *path)
{
	struct elf_file file;

	if (!elf_file_open(&file, path))
		return OBSTACLE_NONE;
	enum obstacle obstacle = format_obstacle(&file);

	elf_file_close(&file);
	return obstacle;
}

/* The library and the launcher say for themselves what they find in the code. */
static const char *rewriting_obstacle(const char *path)
{
	char interpreter[PATH_MAX];
	struct elf_file file;
	struct layout layout;
	int fd;

	if (!launch_program())
		return "is a Go program, and rewriting needs x86-64, glibc and fabsock-launcher";
	if (!elf_file_open(&file, path))
		return NULL;

	bool is_dynamic = elf_file_interpreter(&file, interpreter);

	elf_file_close(&file);
	if (is_dynamic)
		return strstr(interpreter, "/ld-musl-") ? obstacle_words(OBSTACLE_MUSL) : NULL;

	const char *fault = launch_open(path, &layout, &fd);

	if (!fault)
		close(fd);
	return fault;
}

const char *program_obstacle(const char *name, bool rewrite)
{
	char path[PATH_MAX];
	struct stat file;

	if (!program_find(name, path) || stat(path, &file) || !S_ISREG(file.st_mode))
		return NULL;
	if (file.st_mode & S_ISUID && file.st_uid != getuid())
		return "is setuid, so the loader ignores LD_PRELOAD";
	if (file.st_mode & S_ISGID && file.st_gid != getgid())
		return "is setgid, so the loader ignores LD_PRELOAD";
	if (getuid() && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities, so the loader ignores LD_PRELOAD";

	enum obstacle obstacle = file_obstacle(path);

	return obstacle == OBSTACLE_GO && rewrite ? rewriting_obstacle(path) : obstacle_words(obstacle);
}

static bool started_with_privileges(pid_t pid)
{
	FILE *file = process_open(pid, "auxv");
	Elf64_auxv_t entry;
	bool secure = false;

	while (file && !secure && fread(&entry, sizeof(entry), 1, file) == 1)
		secure = entry.a_type == AT_SECURE && entry.a_un.a_val;
	if (file)
		fclose(file);
	return secure;
}

static bool passes_libc_by(const struct elf_file *file, const char *name)
{
	static struct tree scanned;
	struct scanned_file {
		struct tree_key key;
		bool known, passes;
	} *entry = tree_get(&scanned, (struct tree_key){ file->status.st_dev, file->status.st_ino }, sizeof(*entry));

	if (!entry->known)
		entry->passes = elf_file_passes_libc_by(file, name);
	entry->known = true;
	return entry->passes;
}

/* Only root may open the very file. Others get the one that has its path now, which a restart would load. */
static bool open_mapped(struct elf_file *file, pid_t pid, const char *line, const char *name)
{
	char path[PATH_MAX + 64], *dash;
	unsigned long start = strtoul(line, &dash, 16), end = strtoul(dash + 1, NULL, 16);

	snprintf(path, sizeof(path), "/proc/%d/map_files/%lx-%lx", pid, start, end);
	if (elf_file_open(file, path))
		return true;
	snprintf(path, sizeof(path), "/proc/%d/root%s", pid, name);
	return elf_file_open(file, path);
}

/* The path in a line of /proc/PID/maps, if that maps code from a file. */
static const char *code_path(char *line)
{
	static const char deleted[] = " (deleted)";
	const char *permissions = strchr(line, ' ');
	char *path = strchr(line, '/');

	if (!path || !permissions || strncmp(permissions, " r-x", 4) != 0)
		return NULL;
	size_t length = strcspn(path, "\n");

	path[length] = '\0';
	if (length > strlen(deleted) && strcmp(path + length - strlen(deleted), deleted) == 0)
		path[length - strlen(deleted)] = '\0';
	return path;
}

/* Returns whether a libc is among them. */
static bool examine_objects(struct reach *reach, pid_t pid, bool scan)
{
	FILE *maps = process_open(pid, "maps");
	char *line = NULL;
	size_t size = 0;
	bool has_libc = false;

	while (maps && getline(&line, &size, maps) > 0) {
		const char *path = code_path(line);
		struct elf_file file;

		if (!path)
			continue;
		const char *name = strrchr(path, '/') + 1;

		reach->known = true;
		reach->preloaded |= strcmp(name, "libfabsock-preload.so") == 0;
		reach->rewritten |= strcmp(name, "libfabsock_rewrite.so") == 0;
		has_libc |= !strncmp(name, "libc.so", 7) || !strncmp(name, "libc-2.", 7);
		if (!scan || *reach->object || !open_mapped(&file, pid, line, path))
			continue;
		if (passes_libc_by(&file, name))
			snprintf(reach->object, sizeof(reach->object), "%s", name);
		elf_file_close(&file);
	}
	if (maps)
		fclose(maps);
	free(line);
	return has_libc;
}

struct reach program_reach(pid_t pid)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/%d/exe", pid);
	struct reach reach = { .obstacle = file_obstacle(path) };
	bool has_libc =
		examine_objects(&reach, pid, reach.obstacle != OBSTACLE_GO && reach.obstacle != OBSTACLE_32_BIT);

	/* Its streams say so, if that has failed. */
	if (reach.rewritten)
		return (struct reach){ .known = true, .preloaded = true, .rewritten = true };
	/* The loader itself looks static, when it is run as a program. */
	if ((reach.obstacle == OBSTACLE_STATIC && has_libc) || (reach.obstacle == OBSTACLE_MUSL && reach.preloaded))
		reach.obstacle = OBSTACLE_NONE;
	if (!reach.obstacle && !reach.preloaded && started_with_privileges(pid))
		reach.obstacle = OBSTACLE_SETUID;
	if (!reach.obstacle && *reach.object)
		reach.obstacle = OBSTACLE_INLINE;
	return reach;
}
