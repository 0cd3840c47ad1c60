/*
 * The dynamic linker, in someone else's process. dlopen calls the program's allocator, which may be made for one
 * thread, and waits for a lock that the program holds while a constructor runs, however long that waits for us. So
 * every call of dlopen and its family stands between linker_enter and linker_leave, and both happen inside the guard.
 */
#pragma once

#include "rstream/base/common.h"

/* Takes the dynamic linker's lock. False if it stays taken for a moment, or if this thread must not call malloc. */
bool linker_enter(void);
void linker_leave(void);

/*
 * For a thread of the program's, outside signal handlers and with no lock held. Runs `load` if the service thread had
 * better not: the program has an allocator of its own, or is in a constructor. It does so once.
 */
void linker_load_ahead(void (*load)(void));
/* Whether a thread of ours may call malloc. It is taken for granted until linker_load_ahead has looked. */
bool linker_allocator_is_thread_safe(void);

/* What the object of a handle defines under that name, or NULL. Unlike dlsym, it neither waits nor allocates. */
void *linker_find(void *handle, const char *name);
