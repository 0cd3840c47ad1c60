/*
 * Takes libc's place in the dynamic linker's eyes. In libc's symbol table, in this process's memory, each name that we
 * hook is given the address of our function. Every look-up that ends in libc then finds us: from a plugin loaded with
 * RTLD_DEEPBIND, by dlsym or dlvsym in any handle, or by another interposer's RTLD_NEXT. dlopen and dlsym themselves
 * still see their true callers.
 *
 * An interposer between us and libc thus has us behind it, and our exported name jumps straight to it. It sees every
 * call, as it would without us, and never runs inside one of ours.
 *
 * This happens while the loader relocates the library, before any constructor can have looked a function up. On
 * musl it happens in our constructor, and an interposer between us and libc keeps the process on kernel TCP.
 */
#pragma once

#include <stdbool.h>

struct hook;

/* Defined apart, in a file that is compiled like the hooks. */
extern const bool redirect_is_wanted __attribute__((visibility("hidden")));

/*
 * The edit copies some twenty pages, a tenth of a small program's start. One that links only libc, and can neither look
 * a function up nor get a new connection, is spared it. A module that libc loads into it must then stay on the kernel.
 */
extern bool redirect_was_skipped __attribute__((visibility("hidden")));

/* For the constructor. False if some look-up may still find libc's own function. */
bool redirect_finish(void) __attribute__((visibility("hidden")));
/* The function that a hook stands in for. It does without dlsym, and works before the constructor. */
void *redirect_original(const struct hook *hook) __attribute__((visibility("hidden")));
