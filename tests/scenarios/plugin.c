/* A plugin for plugins.c, built once with lazy and once with immediate binding. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/scenarios/plugin.h"

static ssize_t get(int fd, void *buffer, size_t size)
{
	return read(fd, buffer, size);
}

static int drop(int fd)
{
	return close(fd);
}

/* The test of the result keeps the call from becoming a jump, which would make the host its caller. */
static bool load(const char *name, bool isolated, void **handle)
{
	*handle = isolated ? dlmopen(LM_ID_NEWLM, name, RTLD_LAZY) : dlopen(name, RTLD_LAZY | RTLD_DEEPBIND);
	return *handle;
}

__attribute__((visibility("default"))) const struct plugin plugin = { get, write, drop, load };

__attribute__((constructor)) static void greet(void)
{
	const char *fd = getenv(GREETED_FD);

	if (fd && write(atoi(fd), "!", 1) != 1)
		abort();
}
