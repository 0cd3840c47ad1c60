#include "rewrite/launcher/request.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "rewrite/go/tables.h"
#include "rstream/base/parse.h"
#include "rstream/base/sys.h"

static const char UNREADABLE[] = "cannot be read and run";

static const char *examine(int fd, struct layout *layout)
{
	struct stat status = { 0 };

	memset(layout, 0, sizeof *layout);
	if (sys(fstat, fd, &status) || sys(pread64, fd, layout, sizeof *layout, 0) < 0)
		return UNREADABLE;
	/* Only the kernel's exec grants these. */
	if (status.st_mode & (S_ISUID | S_ISGID))
		return "is setuid or setgid";
	if (sys(fgetxattr, fd, "security.capability", NULL, 0) > 0)
		return "has file capabilities";
	return layout_fault(layout, status.st_size);
}

const char *launch_open(const char *path, struct layout *layout, int *fd)
{
	struct stat status = { 0 };

	/* Opening a device may act on it. */
	if (sys(newfstatat, AT_FDCWD, path, &status, 0) || !S_ISREG(status.st_mode) ||
	    sys(faccessat, AT_FDCWD, path, X_OK))
		return UNREADABLE;
	*fd = sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	if (*fd < 0)
		return UNREADABLE;

	const char *fault = examine(*fd, layout);

	if (fault)
		sys(close, *fd);
	return fault;
}

/* Without a libc, Go's own linker has made the file, and that starts the data with the mark. */
static bool is_go(int fd, const struct layout *layout)
{
	char mark[sizeof GO_BUILD_MARK] = "";

	for (const Elf64_Phdr *each = layout->segments; each < layout->segments + layout->header.e_phnum; each++)
		if (each->p_type == PT_LOAD && each->p_flags & PF_W &&
		    sys(pread64, fd, mark, sizeof mark - 1, each->p_offset) > 0 && !strcmp(mark, GO_BUILD_MARK))
			return true;
	return false;
}

bool launch_request(char entry[LAUNCH_REQUEST_SIZE], const char *path, enum launch_failure failure)
{
	struct layout layout;
	int fd;

	if (launch_open(path, &layout, &fd))
		return false;

	bool wanted = is_go(fd, &layout) && strlen(path) < PATH_MAX && !path_is_of_process(path);

	sys(close, fd);
	if (wanted) {
		char *end = stpcpy(entry, LAUNCH_VARIABLE "=");

		*end = failure;
		stpcpy(end + 1, path);
	}
	return wanted;
}
