/* Another preload, for plugins.c: it stands in for read, and finds libc's in its constructor. */
#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <unistd.h>

#pragma GCC visibility push(default)

void (*before_read)(int fd);
static typeof(read) *next_read;

__attribute__((constructor)) static void find_next(void)
{
	next_read = dlsym(RTLD_NEXT, "read");
}

ssize_t read(int fd, void *buffer, size_t size)
{
	if (!next_read)
		find_next();
	if (before_read)
		before_read(fd);
	return next_read(fd, buffer, size);
}
