#include "rstream/peer/fdinfo.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"

static struct reader {
	struct lock lock;
	int slot, file; /* the file is about the slot */
	int original; /* of the copy in the slot, or -1 */
	char *text;
	bool kept;
} reader = { LOCK_OF(RANK_DIAG), -1, -1, -1, NULL, false };

static void close_reader(void)
{
	hidden_close(&reader.file);
	hidden_close(&reader.slot);
	reader.file = reader.slot = -1;
	pages_put(reader.text, FDINFO_LONGEST + 1);
	reader.text = NULL;
	reader.original = -1;
}

static int open_file(const char *folder)
{
	char path[48];

	snprintf(path, sizeof path, "/proc/%s/fdinfo/%d", folder, reader.slot);
	return HIDDEN(sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC));
}

static int open_reader(void)
{
	if (reader.file >= 0)
		return 0;
	reader.slot = HIDDEN(sys(epoll_create1, EPOLL_CLOEXEC));
	reader.file = reader.slot < 0 ? reader.slot : open_file("self");
	/* The main thread may have ended. */
	if (reader.file == -ENOENT || reader.file == -EACCES)
		reader.file = open_file("thread-self");

	int error = reader.file < 0 ? reader.file : 0;

	if (error)
		close_reader();
	return error;
}

int fdinfo_open(void)
{
	lock(&reader.lock);
	int error = open_reader();

	unlock(&reader.lock);
	return error;
}

static long read_text(int fd)
{
	if (open_reader() || (!reader.text && !(reader.text = pages_get(FDINFO_LONGEST + 1))))
		return 0;
	if (reader.original != fd && sys(dup3, fd, reader.slot, O_CLOEXEC) < 0)
		return 0;
	reader.original = fd;
	return sys(pread64, reader.file, reader.text, FDINFO_LONGEST, 0);
}

size_t fdinfo_read(int fd, void (*take)(void *context, char *text), void *context)
{
	lock(&reader.lock);
	long length = read_text(fd);

	/* The thread that the file is about has ended. */
	if (length == -ENOENT) {
		close_reader();
		length = read_text(fd);
	}
	if (length > 0 && length < FDINFO_LONGEST) {
		reader.text[length] = '\0';
		take(context, reader.text);
	}
	unlock(&reader.lock);
	return length > 0 ? length : 0;
}

void fdinfo_drop(int fd)
{
	lock(&reader.lock);
	if (fd >= 0 && reader.original == fd) {
		sys(dup3, reader.file, reader.slot, O_CLOEXEC);
		reader.original = -1;
	}
	unlock(&reader.lock);
}

void fdinfo_close(void)
{
	lock(&reader.lock);
	if (!reader.kept)
		close_reader();
	unlock(&reader.lock);
}

void fdinfo_keep(void)
{
	lock(&reader.lock);
	reader.kept = !open_reader();
	unlock(&reader.lock);
}

void fdinfo_give_up(void)
{
	lock(&reader.lock);
	reader.kept = false;
	close_reader();
	unlock(&reader.lock);
}

void fdinfo_forget(void)
{
	reader = (struct reader){ LOCK_OF(RANK_DIAG), -1, -1, -1, NULL, false };
}
