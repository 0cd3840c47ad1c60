/* What plugin.c exports under the name "plugin". */
#pragma once

#ifndef __GLIBC__
/* musl has one namespace and one order of look-ups. */
#define RTLD_DEEPBIND 0
#define dlmopen(namespace, name, flags) dlopen(name, flags)
#endif

#include <stdbool.h>
#include <sys/types.h>

/* If this variable names a descriptor, the plugin's constructor writes "!" to it. */
#define GREETED_FD "PLUGIN_GREETS"

struct plugin {
	ssize_t (*read)(int fd, void *buffer, size_t size);
	ssize_t (*write)(int fd, const void *buffer, size_t size);
	int (*close)(int fd);
	/* Loads another plugin: deep-bound, or in a new namespace. */
	bool (*load)(const char *name, bool isolated, void **handle);
};
