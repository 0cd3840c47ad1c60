#include "rstream/base/modules.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/base/common.h"
#include "rstream/base/log.h"

static char own_folder[PATH_MAX];

void modules_look_beside(const char *library)
{
	if (realpath(library, own_folder))
		*strrchr(own_folder, '/') = '\0';
	else
		own_folder[0] = '\0';
}

/* The name that we were loaded by may be relative, and the program may change its directory. It runs first of ours. */
__attribute__((constructor(101))) static void find_own_folder(void)
{
	Dl_info self;

	if (dladdr(own_folder, &self) && self.dli_fname)
		modules_look_beside(self.dli_fname);
}

bool modules_find(const char *file, const char *built, char path[MODULE_PATH_SIZE])
{
	/* Installed; then in the build tree, seen from preload/.libs and from a folder one deeper. */
	const char *const places[][2] = { { "", "libfabric" }, { "../../", built }, { "../../../", built } };

	for (size_t i = 0; i < ARRAY_LENGTH(places) && own_folder[0]; i++) {
		snprintf(path, MODULE_PATH_SIZE, "%s/%s%s/%s", own_folder, places[i][0], places[i][1], file);
		if (!access(path, F_OK))
			return true;
	}
	log_trace(NULL, "%s is not in %s/libfabric", file, own_folder);
	return false;
}

void *modules_open(const char *name, const char *built)
{
	char file[64], path[MODULE_PATH_SIZE];

	snprintf(file, sizeof file, "libfabsock_%s.so", name);
	if (!modules_find(file, built, path))
		return NULL;

	void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);

	if (!handle)
		log_trace(NULL, "%s", dlerror());
	return handle;
}
