/* The files here define, hidden in each object that needs it, what glibc 2.28 has in another form or not at all. */
#pragma once

#if defined(__x86_64__)
#define VERSION_ON_X86_64(version) version
#else
#define VERSION_ON_X86_64(version) "GLIBC_2.17" /* the first for AArch64 */
#endif

/* Makes `alias` stand for an old version of libc's symbol. */
#define OLD_SYMBOL(alias, name, version) __asm__(".symver " #alias ", " #name "@" VERSION_ON_X86_64(version))
