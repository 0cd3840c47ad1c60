#include "rstream/base/linker.h"

#include <dlfcn.h>
#include <pthread.h>

#include "rstream/base/symbols.h"
#include "rstream/base/sys.h"

enum { PATIENCE_MILLISECONDS = 200 };

enum allocator { ALLOCATOR_LIBC, ALLOCATOR_THREAD_SAFE, ALLOCATOR_UNKNOWN };

static _Atomic enum allocator allocator;
static pthread_mutex_t *_Atomic load_lock; /* recursive; NULL where it is not known */
static THREAD_LOCAL bool is_loading_ahead;

static const Elf64_Sym *definition(const struct link_map *object, const char *name)
{
	struct symbols symbols;

	symbols_read(&symbols, object);
	return symbols_find(&symbols, name);
}

void *linker_find(void *handle, const char *name)
{
	/* In glibc and in musl, a handle points to the object's link map. */
	const struct link_map *object = handle;
	const Elf64_Sym *symbol = object ? definition(object, name) : NULL;

	return symbol ? (void *)(object->l_addr + symbol->st_value) : NULL; /* NOLINT(performance-no-int-to-ptr) */
}

#ifdef __GLIBC__
/* Inside dl_iterate_phdr, which keeps the list as it is. */
static struct link_map *first_to_define(const char *name)
{
	struct link_map *object = _r_debug.r_map;

	while (object && !definition(object, name))
		object = object->l_next;
	return object;
}

static int identify_allocator(struct dl_phdr_info *first, size_t size, void *unused)
{
	/* jemalloc, tcmalloc, mimalloc, and the sanitizers. */
	static const char *const marks[] = { "mallctl", "tc_malloc", "mi_malloc", "__sanitizer_get_allocated_size" };
	const struct link_map *object = first_to_define("malloc");
	enum allocator found = ALLOCATOR_UNKNOWN;

	(void)first, (void)size, (void)unused;
	for (size_t i = 0; object && i < ARRAY_LENGTH(marks); i++)
		if (definition(object, marks[i]))
			found = ALLOCATOR_THREAD_SAFE;
	allocator = object && definition(object, "gnu_get_libc_version") ? ALLOCATOR_LIBC : found;
	return 1;
}

static bool is_recursive(const pthread_mutex_t *mutex)
{
	return mutex->__data.__kind == PTHREAD_MUTEX_RECURSIVE;
}

static bool is_held_here(const pthread_mutex_t *mutex)
{
	return __atomic_load_n(&mutex->__data.__owner, __ATOMIC_RELAXED) == sys(gettid);
}

/*
 * glibc has no call that tries dlopen's lock. It lies in _rtld_global, just before the one that dl_iterate_phdr holds
 * during this call.
 */
__attribute__((no_sanitize_thread)) static int find_lock(struct dl_phdr_info *first, size_t size, void *unused)
{
	struct link_map *linker = first_to_define("_rtld_global");
	char *state = linker_find(linker, "_rtld_global");
	size_t length = state ? definition(linker, "_rtld_global")->st_size : 0;

	(void)first, (void)size, (void)unused;
	for (size_t at = 0; at + 2 * sizeof(pthread_mutex_t) <= length && !load_lock; at += _Alignof(pthread_mutex_t)) {
		pthread_mutex_t *pair = (void *)(state + at);

		if (is_recursive(&pair[0]) && is_recursive(&pair[1]) && is_held_here(&pair[1]))
			load_lock = pair;
	}
	return 1;
}

/* Returns whether this thread is inside dlopen or dlclose. */
static bool survey(bool allocator_too)
{
	static _Atomic bool lock_sought, allocator_identified;

	if (!lock_sought)
		lock_sought = dl_iterate_phdr(find_lock, NULL);
	if (allocator_too && !allocator_identified)
		allocator_identified = dl_iterate_phdr(identify_allocator, NULL);
	return load_lock && __atomic_load_n(&load_lock->__data.__owner, __ATOMIC_RELAXED) && is_held_here(load_lock);
}
#else
/* musl's dlopen has an allocator of its own, and gives up its lock before it runs constructors. */
static bool survey(bool allocator_too)
{
	(void)allocator_too;
	return false;
}
#endif

bool linker_allocator_is_thread_safe(void)
{
	return allocator != ALLOCATOR_UNKNOWN;
}

bool linker_enter(void)
{
	if (!is_loading_ahead && !linker_allocator_is_thread_safe())
		return false;
	survey(false);
	for (int waited = 0; load_lock && pthread_mutex_trylock(load_lock); waited++) {
		if (is_loading_ahead || waited == PATIENCE_MILLISECONDS)
			return false;
		sys_sleep(MILLISECOND);
	}
	return true;
}

void linker_leave(void)
{
	/* Our last error is not the program's to see. libc keeps it on the heap until it is asked once more. */
	while (dlerror())
		continue;
	if (load_lock)
		pthread_mutex_unlock(load_lock);
}

void linker_load_ahead(void (*load)(void))
{
	static _Atomic bool done;

	if (done || (!survey(true) && allocator == ALLOCATOR_LIBC))
		return;
	is_loading_ahead = true;
	if (linker_enter()) {
		load();
		done = true;
		linker_leave();
	}
	is_loading_ahead = false;
}
