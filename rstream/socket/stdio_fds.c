#include "rstream/socket/stdio_fds.h"

#include "rstream/base/common.h"

enum { FILE_SLOTS = 1 << 15 };

/* Numbers that share a slot, or a count that has stuck at its top, only keep a socket on the kernel. */
static _Atomic uint8_t files[FILE_SLOTS];

static void count_file(int fd, int step)
{
	if (fd < 0)
		return;

	_Atomic uint8_t *slot = &files[fd % FILE_SLOTS];
	uint8_t count = *slot;

	while (count != UINT8_MAX && count + step >= 0 && !atomic_compare_exchange_weak(slot, &count, count + step))
		continue;
}

void stdio_fds_add(int fd)
{
	count_file(fd, 1);
}

void stdio_fds_remove(int fd)
{
	count_file(fd, -1);
}

bool stdio_fds_include(int fd)
{
	return fd >= 0 && (fd <= 2 || load_relaxed(&files[fd % FILE_SLOTS]));
}
