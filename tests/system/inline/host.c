/* A library that loads another from its own search path. */
#include <dlfcn.h>
#include <stddef.h>

int load(const char *name);

int load(const char *name)
{
	return dlopen(name, RTLD_NOW) != NULL;
}
