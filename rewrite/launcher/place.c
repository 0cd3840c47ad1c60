/* Apart from request.c, as the launcher must link nothing that has thread-local storage. */
#include <fcntl.h>

#include "rewrite/launcher/request.h"
#include "rstream/base/modules.h"
#include "rstream/base/sys.h"

const char *launch_program(void)
{
	static char path[MODULE_PATH_SIZE];
	static bool sought, found;

	if (!sought)
		found = modules_find("fabsock-launcher", "rewrite", path);
	sought = true;
	return found && !sys(faccessat, AT_FDCWD, path, X_OK) ? path : NULL;
}
