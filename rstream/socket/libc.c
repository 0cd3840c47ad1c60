#include "rstream/socket/libc.h"

#include <dlfcn.h>
#include <errno.h>

extern struct libc_slot __start_libc_slots[] __attribute__((visibility("hidden")));
extern struct libc_slot __stop_libc_slots[] __attribute__((visibility("hidden")));

void *(*libc_find_original)(const char *name);

static long missing(void)
{
	return libc_result(-ENOSYS);
}

void *libc_resolve_in(const char *library, const char *name)
{
	int saved = errno;
	void *function = dlsym(RTLD_NEXT, name), *handle = function ? NULL : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);

	if (handle) {
		function = dlsym(handle, name);
		dlclose(handle);
	}
	errno = saved;
	return function ?: (void *)missing;
}

void *libc_resolve(struct libc_slot *slot)
{
	void *function = libc_find_original ? libc_find_original(slot->name) : NULL;

	if (!function)
		function = libc_resolve_in("libc.so.6", slot->name);
	slot->function = function;
	return function;
}

void libc_resolve_all(void)
{
	for (struct libc_slot *slot = __start_libc_slots; slot < __stop_libc_slots; slot++)
		if (!slot->function)
			libc_resolve(slot);
}

long libc_result(long result)
{
	if (result >= 0)
		return result;
	errno = -result;
	return -1;
}
