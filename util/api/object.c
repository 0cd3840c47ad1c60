#include "util/api/object.h"

#include <stdio.h>

int object_no_bind(struct fid *fid, struct fid *other, uint64_t flags)
{
	return -FI_ENOSYS;
}

int object_no_control(struct fid *fid, int command, void *argument)
{
	return -FI_ENOSYS;
}

int object_no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context)
{
	return -FI_ENOSYS;
}

const char *object_describe_error(int error, char *buffer, size_t length)
{
	if (!buffer || !length)
		return fi_strerror(error);
	snprintf(buffer, length, "%s", fi_strerror(error));
	return buffer;
}
