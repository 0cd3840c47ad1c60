#include "tools/draft.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/command.h"

void draft_check_target(const char *target)
{
	struct stat file;

	if (!lstat(target, &file) && !S_ISREG(file.st_mode))
		fail(EXIT_FAILURE, "%s is not a regular file, and is left alone", target);
}

void draft_begin(struct draft *self, const char *target)
{
	draft_check_target(target);
	/* node_exporter reads only the files whose names end in ".prom". */
	snprintf(self->path, sizeof(self->path), "%s.XXXXXX", target);
	int fd = mkstemp(self->path);

	self->target = target;
	self->out = fd < 0 ? NULL : fdopen(fd, "w");
	if (!self->out)
		fail(EXIT_FAILURE, "cannot write beside %s: %s", target, strerror(errno));
}

void draft_finish(struct draft *self, mode_t mode)
{
	mode_t mask = umask(0);

	umask(mask);
	if (!fchmod(fileno(self->out), mode & ~mask) && !ferror(self->out) && !fclose(self->out) &&
	    !rename(self->path, self->target))
		return;
	int error = errno;

	unlink(self->path);
	fail(EXIT_FAILURE, "cannot write %s: %s", self->target, strerror(error));
}
