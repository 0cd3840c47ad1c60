#include "rstream/socket/libc.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#include "rstream/base/sys.h"

extern struct libc_slot __start_libc_slots[] __attribute__((visibility("hidden")));
extern struct libc_slot __stop_libc_slots[] __attribute__((visibility("hidden")));

void *(*libc_find_original)(const char *name);

static long missing(void)
{
	return libc_result(-ENOSYS);
}

static long bare_preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	return libc_result(sys(preadv2, fd, parts, count, offset, 0, flags));
}

static long bare_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	return libc_result(sys(pwritev2, fd, parts, count, offset, 0, flags));
}

static long bare_epoll_pwait2(int fd, void *events, int capacity, const void *timeout, const sigset_t *mask)
{
	return libc_result(sys(epoll_pwait2, fd, events, capacity, timeout, mask, _NSIG / 8));
}

/* Where musl or an older glibc lacks one of these, a program still reaches it, and so us, through syscall(). */
static void *stand_in(const char *name)
{
	if (strcmp(name, "preadv2") == 0)
		return bare_preadv2;
	if (strcmp(name, "pwritev2") == 0)
		return bare_pwritev2;
	if (strcmp(name, "epoll_pwait2") == 0)
		return bare_epoll_pwait2;
	return missing;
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
	return function ?: stand_in(name);
}

void *libc_resolve(struct libc_slot *slot)
{
	void *function = libc_find_original ? libc_find_original(slot->name) : NULL;

	if (function == LIBC_LACKS_IT)
		function = stand_in(slot->name);
	else if (!function)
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
