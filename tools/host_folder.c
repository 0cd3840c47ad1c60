#include "tools/host_folder.h"

#include <errno.h>
#include <sys/stat.h>

int host_folder_make(void)
{
	mode_t mask = umask(0);
	int error = mkdir(HOST_FOLDER, 0755) && errno != EEXIST ? -errno : 0;

	umask(mask);
	return error;
}

bool host_folder_is_closed(void)
{
	struct stat folder;

	return !stat(HOST_FOLDER, &folder) && !(folder.st_mode & S_IXOTH);
}
