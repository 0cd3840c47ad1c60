/*
 * The kernel's clocks, read through the vDSO itself. A program may put its own clock_gettime in front of libc's, as
 * libfaketime does, while the kernel's timeouts go on by the real time. Safe in a signal handler; keeps errno.
 */
#pragma once

#include <elf.h>
#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <time.h>

typedef int kernel_clock_function(clockid_t, struct timespec *);

/* In assembly, because libc's syscall() can be replaced as well. */
static inline int kernel_clock_by_trap(clockid_t clock, struct timespec *now)
{
#if defined(__x86_64__) && !defined(__clang_analyzer__)
	long result = SYS_clock_gettime;

	__asm__ volatile("syscall" : "+a"(result) : "D"((long)clock), "S"(now) : "rcx", "r11", "memory");
	return result;
#elif defined(__aarch64__) && !defined(__clang_analyzer__)
	register long x8 __asm__("x8") = SYS_clock_gettime, x0 __asm__("x0") = clock, x1 __asm__("x1") = (long)now;

	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1) : "memory");
	return x0;
#else
	return clock_gettime(clock, now);
#endif
}

/* The vDSO is mapped whole, so a file offset is an offset into its image. */
static inline kernel_clock_function *kernel_clock_among(const char *image, const Elf64_Shdr *sections,
							const Elf64_Shdr *symbols)
{
	const Elf64_Sym *symbol = (const Elf64_Sym *)(image + symbols->sh_offset);
	const char *names = image + sections[symbols->sh_link].sh_offset;

	for (size_t left = symbols->sh_size / sizeof *symbol; left; left--, symbol++) {
		const char *name = names + symbol->st_name;

		if (!strcmp(name, "__vdso_clock_gettime") || !strcmp(name, "__kernel_clock_gettime"))
			return (kernel_clock_function *)(image + symbols->sh_offset +
							 (symbol->st_value - symbols->sh_addr));
	}
	return kernel_clock_by_trap;
}

static __attribute__((noinline, cold, unused)) kernel_clock_function *kernel_clock_find(void)
{
	int saved = errno;
	const char *image = (const char *)getauxval(AT_SYSINFO_EHDR);
	const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;

	errno = saved;
	if (!image || header->e_ident[EI_CLASS] != ELFCLASS64)
		return kernel_clock_by_trap;

	const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);

	for (unsigned i = 0; i < header->e_shnum; i++)
		if (sections[i].sh_type == SHT_DYNSYM)
			return kernel_clock_among(image, sections, &sections[i]);
	return kernel_clock_by_trap;
}

static inline struct timespec kernel_clock(clockid_t clock)
{
	static kernel_clock_function *_Atomic known;
	kernel_clock_function *function = atomic_load_explicit(&known, memory_order_relaxed);
	struct timespec now;

	if (__builtin_expect(!function, 0))
		known = function = kernel_clock_find();
	function(clock, &now);
	return now;
}
