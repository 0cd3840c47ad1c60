#include "rstream/peer/meet/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/random.h"
#include "rstream/base/sys.h"

#define NAME_START "fabsock-"

enum { SOCKET_FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK, BACKLOG = 256, SWEEP_BATCHES = 64 };

struct folder_name folder_name_of(uint16_t prefix, unsigned slot)
{
	struct folder_name name;

	snprintf(name.text, sizeof name.text, NAME_START "%04x.%u", prefix, slot);
	return name;
}

/* Names what a descriptor holds, however long its path is and whatever has that path by now. */
static struct sockaddr_un address_of(int fd, const char *name)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	snprintf(address.sun_path, sizeof address.sun_path, "/proc/thread-self/fd/%d%s%s", fd, *name ? "/" : "", name);
	return address;
}

int folder_open(const char *path)
{
	int folder = HIDDEN(sys(openat, AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC));
	struct sockaddr_un address = address_of(folder, "");

	/* A read-only mount lets sockets be called, but would serve only half of this process's streams. */
	long access = sys(faccessat, AT_FDCWD, address.sun_path, W_OK | X_OK);

	/* That call judges by the real user, and the calls that follow by the effective one. */
	return hidden_unless_failed(folder, access == -EACCES && sys(getuid) != sys(geteuid) ? 0 : access);
}

/* Returns a descriptor that holds the socket's file, so that the name may change meanwhile. */
static int hold_socket(int folder, const char *name, struct meeting_place *place)
{
	struct stat status = { 0 };
	int file = HIDDEN(sys(openat, folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC));

	if (file < 0)
		return file;

	bool is_socket = sys(fstat, file, &status) == 0 && S_ISSOCK(status.st_mode);

	*place = (struct meeting_place){ status.st_dev, status.st_ino };
	return hidden_unless_failed(file, is_socket ? 0 : -ENOTSOCK);
}

static int connect_to(int file, int type)
{
	struct sockaddr_un address = address_of(file, "");
	int fd = file < 0 ? file : HIDDEN(sys(socket, AF_UNIX, type | SOCKET_FLAGS, 0));

	return fd < 0 ? fd : hidden_unless_failed(fd, sys(connect, fd, &address, sizeof address));
}

static int call(int folder, const char *name, int type, struct meeting_place *place)
{
	int file = hold_socket(folder, name, place), fd = connect_to(file, type);

	hidden_close(&file);
	return fd;
}

int folder_call(int folder, const struct folder_name *name, struct meeting_place *place)
{
	return call(folder, name->text, SOCK_SEQPACKET, place);
}

/* A living socket objects to the wrong type from its bind on, and its owner notices nothing. */
static bool clear_if_stale(int folder, const char *name)
{
	int fd = call(folder, name, SOCK_DGRAM, &(struct meeting_place){ 0 });
	bool stale = fd == -ECONNREFUSED;

	hidden_close(&fd);
	return stale && sys(unlinkat, folder, name, 0) == 0;
}

void folder_sweep(int folder)
{
	_Alignas(struct dirent64) char entries[4096];
	int list = HIDDEN(sys(openat, folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
	long length;

	for (int i = 0; i < SWEEP_BATCHES && (length = sys(getdents64, list, entries, sizeof entries)) > 0; i++) {
		for (long at = 0; at < length;) {
			const struct dirent64 *entry = (const struct dirent64 *)(entries + at);

			if (strncmp(entry->d_name, NAME_START, strlen(NAME_START)) == 0)
				clear_if_stale(folder, entry->d_name);
			at += entry->d_reclen;
		}
	}
	hidden_close(&list);
}

/* A stranger may have put a socket of its own at the name since our bind. Ours is the one that our call arrives at. */
static int prove_ours(int file, int listener)
{
	int caller = connect_to(file, SOCK_SEQPACKET), called = -1;
	struct ucred who = { 0 };

	if (caller < 0)
		return caller;
	called = HIDDEN(sys(accept4, listener, NULL, NULL, SOCKET_FLAGS));
	sys(getsockopt, called, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){ sizeof who });
	hidden_close(&called);
	hidden_close(&caller);
	return who.pid == sys(getpid) ? 0 : -EAGAIN;
}

/* Who may meet is for the folder's own mode to say. */
static int open_to_all(int folder, struct folder_listener *listener)
{
	int file = hold_socket(folder, listener->name.text, &listener->place);
	struct sockaddr_un address = address_of(file, "");
	int error = file < 0 ? file : prove_ours(file, listener->fd);

	if (!error)
		error = sys(fchmodat, AT_FDCWD, address.sun_path, 0666);
	hidden_close(&file);
	return error;
}

int folder_listen(int folder, struct folder_listener *listener)
{
	snprintf(listener->name.text, sizeof listener->name.text, NAME_START "%016" PRIx64, random_number());
	listener->fd = HIDDEN(sys(socket, AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0));
	if (listener->fd < 0)
		return listener->fd;

	struct sockaddr_un address = address_of(folder, listener->name.text);
	int error = sys(bind, listener->fd, &address, sizeof address);

	if (!error) {
		error = sys(listen, listener->fd, BACKLOG) ?: open_to_all(folder, listener);
		if (error)
			sys(unlinkat, folder, listener->name.text, 0);
	}
	if (error)
		hidden_close(&listener->fd);
	return error;
}

int folder_link(int folder, const struct folder_listener *listener, const struct folder_name *name)
{
	int error = sys(linkat, folder, listener->name.text, folder, name->text, 0);

	if (error == -EEXIST && clear_if_stale(folder, name->text))
		error = sys(linkat, folder, listener->name.text, folder, name->text, 0);
	return error;
}

bool folder_leads_to(int folder, const struct folder_name *name, const struct folder_listener *listener)
{
	struct stat status;

	return sys(newfstatat, folder, name->text, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
	       status.st_dev == listener->place.device && status.st_ino == listener->place.inode;
}

void folder_unlink(int folder, const struct folder_name *name, const struct folder_listener *listener)
{
	if (folder_leads_to(folder, name, listener))
		sys(unlinkat, folder, name->text, 0);
}
