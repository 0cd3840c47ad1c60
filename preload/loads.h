/*
 * Notices objects that are loaded while the program runs, before their code is used.
 *
 * A hook on dlopen could not: the object is unknown before the call, and its constructors have run after it. But the
 * start files of glibc make each object call __gmon_start__, if anybody defines that, ahead of its constructors. An
 * object that was linked without them, or for musl, is noticed at the dlsym that leads to it.
 */
#pragma once

enum load_sign { LOAD_INITIALIZING, LOAD_LOOKING_UP };

/* Until it is set, a sign costs a load and a branch. The thread may hold the dynamic linker's lock. */
extern void (*_Atomic loads_handler)(enum load_sign sign) __attribute__((visibility("hidden")));
