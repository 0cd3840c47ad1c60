/* libfabric is loaded as a dependency of this module, whose constructor runs ahead of those that read variables. */
#include <dlfcn.h>

#include "rstream/link/fabric/environment.h"

__attribute__((constructor)) static void adopt_libfabric(void)
{
	static const char in_this_module;
	void *module = dlopen(ENVIRONMENT_MODULE, RTLD_NOW | RTLD_NOLOAD);

	if (!module)
		return;

	const struct environment_ops *environment = dlsym(module, ENVIRONMENT_SYMBOL);

	if (environment)
		environment->adopt_dependencies(&in_this_module);
	dlclose(module);
}
