/* A FILE reads, writes and closes its number inside libc, so any socket that comes to have it stays on the kernel. */
#include "preload/preload.h"

#include <paths.h>
#include <stdio.h>
#include <unistd.h>

#include "rstream/base/fault.h"
#include "rstream/socket/stdio_fds.h"

static int number_of(FILE *file)
{
	int saved = errno, fd = file ? fileno_unlocked(file) : -1;

	errno = saved;
	return fd;
}

static FILE *note(FILE *file)
{
	stdio_fds_add(number_of(file));
	return file;
}

static void forget(FILE *file)
{
	int fd = number_of(file);

	stdio_fds_remove(fd);
	descriptors_forget(fd, fd);
	if (table_find(fd) && !table_in_vfork_child())
		PROCESS_GUARDED(files_remove(fd));
}

HOOK(FILE *, fopen, const char *path, const char *mode)
{
	return note(NEXT(fopen)(path, mode));
}
ALIAS(fopen64, fopen);

HOOK(FILE *, tmpfile, void)
{
	return note(NEXT(tmpfile)());
}
ALIAS(tmpfile64, tmpfile);

HOOK(FILE *, fdopen, int fd, const char *mode)
{
	FILE *file = note(NEXT(fdopen)(fd, mode));

	if (file)
		process_pin_descriptor(fd, REASON_STDIO);
	return file;
}

HOOK(FILE *, freopen, const char *path, const char *mode, FILE *file)
{
	forget(file);
	return note(NEXT(freopen)(path, mode, file));
}
ALIAS(freopen64, freopen);

HOOK(int, fclose, FILE *file)
{
	forget(file);
	return NEXT(fclose)(file);
}

HOOK(FILE *, popen, const char *command, const char *mode)
{
	lending_before_spawn(&(struct borrower){ _PATH_BSHELL, .environment = environ });
	return note(WITH_PROGRAMS_SIGNALS(NEXT(popen)(command, mode)));
}

HOOK(int, pclose, FILE *file)
{
	forget(file);
	return NEXT(pclose)(file);
}
