/*
 * The launcher. A static program cannot load the library, so this one does, and then maps the program as the kernel
 * would, has it rewritten and jumps to it. If any of that fails, the kernel runs the program after all.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "rewrite/launcher/request.h"
#include "rewrite/rewriter.h"
#include "rstream/base/sys.h"

enum { EXIT_USAGE = 2, EXIT_CANNOT_RUN = 126, HIGH_DESCRIPTOR = 255 };

/* Go takes the word below the thread pointer, which is this if the launcher has no other such variable. */
static __thread void *volatile go_word;

struct launch {
	enum launch_failure failure;
	char path[PATH_MAX];
	char **arguments;
	const Elf64_auxv_t *auxiliary;
	struct layout layout;
};

static bool map_at(uintptr_t start, uintptr_t end, int protection, int fd, off_t offset)
{
	int flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE | (fd < 0 ? MAP_ANONYMOUS : 0);

	return end <= start || mmap((void *)start, end - start, protection, flags, fd, offset) == (void *)start;
}

static bool map_segment(const Elf64_Phdr *segment, int fd)
{
	int protection =
		PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
	uintptr_t slack = segment->p_vaddr % LAYOUT_PAGE, end = segment->p_vaddr + segment->p_filesz;
	uintptr_t rest = -end % LAYOUT_PAGE;

	if (!map_at(segment->p_vaddr - slack, end, protection, fd, segment->p_offset - slack))
		return false;
	if (segment->p_memsz > segment->p_filesz)
		memset((void *)end, 0, rest);
	return map_at(end + rest, segment->p_vaddr + segment->p_memsz, protection, -1, 0);
}

/* Out of the way of the numbers that the program expects to get. */
static int move_high(int fd)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);

	int copy = sys(fcntl, fd, F_DUPFD_CLOEXEC, least(HIGH_DESCRIPTOR, limit.rlim_cur / 2));

	sys(close, fd);
	return copy;
}

/* The preload has loaded it, if this process is to be rewritten. */
static const struct rewriter *find_rewriter(void)
{
	void *module = dlopen("libfabsock_rewrite.so", RTLD_NOW | RTLD_NOLOAD);

	return module ? dlsym(module, REWRITER_SYMBOL) : NULL;
}

/* Returns what went wrong, or NULL. */
static const char *load(struct launch *launch)
{
	static char words[256];
	const struct rewriter *rewriter = find_rewriter();
	struct dl_phdr_info program = { .dlpi_name = "", .dlpi_phdr = launch->layout.segments };
	char absolute[PATH_MAX];
	int fd;
	const char *fault = launch_open(launch->path, &launch->layout, &fd);

	if (fault)
		return fault;
	if (!rewriter || (char *)&go_word + sizeof go_word != __builtin_thread_pointer())
		return "cannot be rewritten: the launcher lacks the library";
	program.dlpi_phnum = launch->layout.header.e_phnum;
	for (const Elf64_Phdr *segment = program.dlpi_phdr; segment < program.dlpi_phdr + program.dlpi_phnum; segment++)
		if (segment->p_type == PT_LOAD && !map_segment(segment, fd))
			return "cannot be mapped at its addresses";
	if (!realpath(launch->path, absolute))
		return "has no absolute path";

	enum reason reason = rewriter->rewrite_launched(&program, move_high(fd), absolute);

	snprintf(words, sizeof words, "cannot be rewritten: %s", reason_words(reason));
	return reason ? words : NULL;
}

static uint64_t auxiliary_value(const struct launch *launch, const Elf64_auxv_t *entry)
{
	const Elf64_Phdr *first = launch->layout.segments;

	switch (entry->a_type) {
	case AT_PHDR:
		return first->p_type == PT_PHDR ? first->p_vaddr : (uintptr_t)first;
	case AT_PHNUM:
		return launch->layout.header.e_phnum;
	case AT_ENTRY:
		return launch->layout.header.e_entry;
	case AT_BASE:
		return 0;
	case AT_EXECFN:
		return (uintptr_t)launch->path;
	default:
		return entry->a_un.a_val;
	}
}

/* With its NULL. */
static size_t length_of(char *const *list)
{
	size_t length = 1;

	while (*list++)
		length++;
	return length;
}

/* Builds the stack that the kernel would have. */
__attribute__((noreturn)) static void enter(const struct launch *launch)
{
	size_t arguments = length_of(launch->arguments), variables = length_of(environ), entries = 1;

	while (launch->auxiliary[entries - 1].a_type != AT_NULL)
		entries++;

	_Alignas(16) uint64_t stack[1 + arguments + variables + 2 * entries], *at = stack;

	*at++ = arguments - 1;
	at = mempcpy(at, launch->arguments, arguments * sizeof *at);
	at = mempcpy(at, environ, variables * sizeof *at);
	for (const Elf64_auxv_t *entry = launch->auxiliary; entry < launch->auxiliary + entries; entry++) {
		*at++ = entry->a_type;
		*at++ = auxiliary_value(launch, entry);
	}
	prctl(PR_SET_NAME, basename(launch->path));
	__asm__ volatile("mov %0, %%rsp\n"
			 "jmp *%1"
			 :
			 : "S"(stack), "a"(launch->layout.header.e_entry), "d"(0)
			 : "memory");
	__builtin_unreachable();
}

/* The library's exec would lead here again. */
static int run_untouched(const struct launch *launch, const char *fault)
{
	if (launch->failure == LAUNCH_NEVER) {
		fprintf(stderr, "fabsock: %s %s; --require forbids running it on kernel TCP\n", launch->path, fault);
		return EXIT_CANNOT_RUN;
	}
	if (launch->failure == LAUNCH_WITH_WARNING)
		fprintf(stderr, "fabsock: warning: %s %s; its streams stay on kernel TCP\n", launch->path, fault);

	long error = sys(execve, launch->path, launch->arguments, environ);

	fprintf(stderr, "fabsock: cannot run %s: %s\n", launch->path, strerror((int)-error));
	return EXIT_CANNOT_RUN;
}

/* The request is the last variable, so its bytes can be blanked for those who read /proc/PID/environ. */
static bool take_request(struct launch *launch)
{
	char *value = getenv(LAUNCH_VARIABLE);

	if (!value || !*value || snprintf(launch->path, sizeof launch->path, "%s", value + 1) >= PATH_MAX)
		return false;
	launch->failure = (unsigned char)*value;
	unsetenv(LAUNCH_VARIABLE);
	value -= strlen(LAUNCH_VARIABLE "=");
	memset(value, 0, strlen(value));
	return true;
}

int main(int argc, char **argv)
{
	static struct launch launch;
	char **variables = argv + argc + 1;

	launch.arguments = argv;
	launch.auxiliary = (const Elf64_auxv_t *)(variables + length_of(variables));
	if (!take_request(&launch)) {
		fputs("fabsock: the launcher is not run by hand; use fabsock run --rewrite\n", stderr);
		return EXIT_USAGE;
	}

	const char *fault = load(&launch);

	if (fault)
		return run_untouched(&launch, fault);
	enter(&launch);
}
