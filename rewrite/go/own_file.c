#include "rewrite/go/own_file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "rstream/base/sys.h"

enum { LINK_SIZE = 32 };

static struct {
	char path[PATH_MAX]; /* absolute; empty unless the program was launched */
	char held[LINK_SIZE]; /* the link of its descriptor, which follows the file as /proc/self/exe would */
	struct stat status;
} own;

void own_file_set(int fd, const char *path)
{
	snprintf(own.path, sizeof own.path, "%s", path);
	snprintf(own.held, sizeof own.held, "/proc/self/fd/%d", fd);
	sys(fstat, fd, &own.status);
}

/* The argument that is a path, if the call follows a link or reads it; or -1. */
static int path_argument(const struct site_call *call)
{
	switch (call->number) {
	case SYS_readlink:
	case SYS_open:
	case SYS_stat:
	case SYS_execve:
		return 0;
	case SYS_readlinkat:
	case SYS_openat:
	case SYS_openat2:
	case SYS_execveat:
		return 1;
	case SYS_newfstatat:
		return call->arguments[3] & AT_SYMLINK_NOFOLLOW ? -1 : 1;
	case SYS_statx:
		return call->arguments[2] & AT_SYMLINK_NOFOLLOW ? -1 : 1;
	default:
		return -1;
	}
}

static bool is_own_link(const char *path)
{
	char by_number[LINK_SIZE];

	if (!sys_page_is_readable((uintptr_t)path) || strncmp(path, "/proc/", strlen("/proc/")) != 0)
		return false;
	snprintf(by_number, sizeof by_number, "/proc/%ld/exe", sys(getpid));
	return !strcmp(path, "/proc/self/exe") || !strcmp(path, "/proc/thread-self/exe") || !strcmp(path, by_number);
}

static bool is_own_file(const char *path)
{
	struct stat status = { 0 };

	return !sys(stat, path, &status) && status.st_dev == own.status.st_dev && status.st_ino == own.status.st_ino;
}

bool own_file_serve(struct site_call *call)
{
	int index = *own.path ? path_argument(call) : -1;

	if (index < 0 || !is_own_link((const char *)call->arguments[index]))
		return false;

	/* An exec closes the descriptor before another launcher could open it. */
	bool by_path = (call->number == SYS_execve && is_own_file(own.path)) || !is_own_file(own.held);
	struct site_call changed = *call;
	long *a = changed.arguments;

	a[index] = (long)(by_path ? own.path : own.held);
	if (by_path && (call->number == SYS_readlink || call->number == SYS_readlinkat)) {
		call->number = least(strlen(own.path), (size_t)a[index + 2]);
		memcpy((char *)a[index + 1], own.path, call->number);
	} else {
		call->number = rewriter_host->serve(&changed)
				       ? changed.number
				       : sys_call(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
	}
	return true;
}
