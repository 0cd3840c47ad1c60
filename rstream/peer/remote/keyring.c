#include "rstream/peer/remote/keyring.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "rstream/base/clock.h"
#include "rstream/base/settings.h"
#include "rstream/base/sys.h"

static const uint64_t REREAD_AFTER = 500 * MILLISECOND;

struct keyring remote_keys;

/* The key file and the root folder, when the keys were read. */
static struct stat file_then, root_then;

static long look_at(const char *path, struct stat *file)
{
	return sys(newfstatat, AT_FDCWD, path, file, 0);
}

static bool is_same_file(const struct stat *one, const struct stat *other)
{
	return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

/* A process that has changed its root or its user keeps its keys, unless it can see that the file has changed. */
static bool is_only_out_of_reach(enum reason reason)
{
	struct stat file, root;

	if (reason == REASON_DESCRIPTORS)
		return true;
	if (reason == REASON_NO_KEY)
		return !look_at("/", &root) && !is_same_file(&root, &root_then);
	if (reason != REASON_UNREADABLE_KEY)
		return false;
	return look_at(settings.key_file, &file) ||
	       (is_same_file(&file, &file_then) && file.st_size == file_then.st_size &&
		!memcmp(&file.st_mtim, &file_then.st_mtim, sizeof file.st_mtim));
}

static enum reason read_keys(void)
{
	struct stat file = { 0 };
	unsigned line;

	look_at(settings.key_file, &file);

	enum reason reason = key_read(settings.key_file, &remote_keys, &line);

	if (!reason) {
		file_then = file;
		look_at("/", &root_then);
	} else if (!remote_keys.count || !is_only_out_of_reach(reason)) {
		explicit_bzero(&remote_keys, sizeof remote_keys);
	}
	return remote_keys.count ? REASON_NONE : reason;
}

enum reason keyring_refresh(void)
{
	static enum reason state;
	static uint64_t valid_until;
	uint64_t now = clock_now();

	if (now >= valid_until) {
		state = read_keys();
		valid_until = state == REASON_DESCRIPTORS ? 0 : now + REREAD_AFTER;
	}
	return state;
}

bool keyring_has(const struct key *key)
{
	for (unsigned i = 0; i < remote_keys.count; i++)
		if (!memcmp(&remote_keys.keys[i], key, sizeof *key))
			return true;
	return false;
}

void keyring_keep(void)
{
	static _Atomic bool reading;
	bool may_leave_host = false;

	for (unsigned i = 0; i < settings.transport_count; i++)
		may_leave_host |= settings.transports[i].path != PATH_SHM;
	if (!may_leave_host || atomic_exchange(&reading, true))
		return;
	keyring_refresh();
	reading = false;
}
