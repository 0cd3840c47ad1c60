/* Finds the preload library and puts it in the environment. */
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "rstream/base/modules.h"
#include "tools/command.h"

#define LIBRARY "libfabsock-preload.so"

static bool is_in(const char *folder, const char *subfolder, char path[PATH_MAX])
{
	char candidate[PATH_MAX];

	return snprintf(candidate, sizeof(candidate), "%s/%s/" LIBRARY, folder, subfolder) < PATH_MAX &&
	       realpath(candidate, path);
}

bool find_preload(char path[PATH_MAX])
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	const char *started_as = (const char *)getauxval(AT_EXECFN);
	char self[PATH_MAX];

	if (realpath("/proc/self/exe", self) || realpath(started_as, self)) {
		const char *folder = dirname(self);

		if (is_in(folder, ".", path) || is_in(folder, "../preload/.libs", path) ||
		    is_in(folder, "../lib", path) || is_in(folder, "../lib64", path))
			return true;
	}
	return is_in(LIBDIR, ".", path);
}

static void append_to_list(const char *name, const char *item)
{
	const char *old = getenv(name) ?: "";
	char *joined;

	for (const char *found = old; (found = strstr(found, item)); found++)
		if ((found == old || strchr(": ", found[-1])) && strchr(": ", found[strlen(item)]))
			return;
	if (asprintf(&joined, "%s%s%s", old, *old ? ":" : "", item) < 0 || setenv(name, joined, 1))
		fail(EXIT_FAILURE, "out of memory");
	free(joined);
}

/* Ours comes last: an allocator or a sanitizer wants to be first, and a wrapper's calls should reach us. */
void use_preload(void)
{
	char path[PATH_MAX];

	if (!find_preload(path))
		fail(EXIT_FAILURE, "cannot find " LIBRARY " beside this program or in " LIBDIR "; run make install");
	modules_look_beside(path);
	if (strchr(path, ':'))
		fail(EXIT_FAILURE, "the loader cannot take a path with a colon: move %s", path);
	/* Its runtime would refuse to come after us, though we let it see every call first. */
	append_to_list("ASAN_OPTIONS", "verify_asan_link_order=0");
	if (!strchr(path, ' ')) {
		append_to_list("LD_PRELOAD", path);
		return;
	}
	/* A space divides LD_PRELOAD, but not LD_LIBRARY_PATH. */
	append_to_list("LD_LIBRARY_PATH", dirname(path));
	append_to_list("LD_PRELOAD", LIBRARY);
}
