#include "rstream/peer/remote/keyring.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "rstream/base/clock.h"
#include "rstream/base/pool.h"
#include "rstream/base/settings.h"
#include "rstream/base/sys.h"
#include "rstream/link/transport.h"

enum { MOST_GROUPS = 256 };

static const uint64_t REREAD_AFTER = 500 * MILLISECOND;

/* All that decides which files a thread may read. */
struct identity {
	uid_t users[3];
	gid_t groups[3], further_groups[MOST_GROUPS];
	int32_t group_count; /* negative if they are too many, and then it equals no identity */
	uint32_t capabilities;
};

/* On a page of its own, which no core dump holds. A fork child finds zeros there, unless `kept` is set. */
static struct held {
	struct keyring keys;
	enum reason state;
	uint64_t valid_until;
	bool kept;
	struct stat file; /* when the keys were read */
	struct identity reader;
} * held;

/* The root folder when keys were last read. */
static struct stat root_then;

static long look_at(const char *path, struct stat *file)
{
	return sys(newfstatat, AT_FDCWD, path, file, 0);
}

static bool is_same_file(const struct stat *one, const struct stat *other)
{
	return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

static bool has_changed_root(void)
{
	struct stat root;

	return root_then.st_ino && !look_at("/", &root) && !is_same_file(&root, &root_then);
}

static void learn_identity(struct identity *self)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct rights[2] = { 0 };

	*self = (struct identity){ 0 };
	sys(getresuid, &self->users[0], &self->users[1], &self->users[2]);
	sys(getresgid, &self->groups[0], &self->groups[1], &self->groups[2]);
	self->group_count = sys(getgroups, MOST_GROUPS, self->further_groups);
	sys(capget, &header, rights);
	self->capabilities = rights[0].effective & (1 << CAP_DAC_OVERRIDE | 1 << CAP_DAC_READ_SEARCH);
}

static bool is_still_the_reader(void)
{
	struct identity self;

	learn_identity(&self);
	return self.group_count >= 0 && !memcmp(&self, &held->reader, sizeof self);
}

/* A process that has confined itself keeps its keys, unless it can see that the file has changed. */
static bool is_only_out_of_reach(const char *path, enum reason reason)
{
	struct stat file;

	if (reason == REASON_DESCRIPTORS || reason == REASON_MEMORY)
		return true;
	if (reason == REASON_NO_KEY)
		return has_changed_root();
	if (reason != REASON_UNREADABLE_KEY || !held->kept)
		return false;
	return look_at(path, &file) ||
	       (is_same_file(&file, &held->file) && !memcmp(&file.st_ctim, &held->file.st_ctim, sizeof file.st_ctim));
}

static enum reason read_keys(void)
{
	const char *path = settings_key_file();
	struct stat file = { 0 };
	unsigned line;

	look_at(path, &file);

	enum reason reason = key_read(path, &held->keys, &line);

	if (!reason) {
		held->file = file;
		learn_identity(&held->reader);
		look_at("/", &root_then);
	} else if (!held->keys.count || !is_only_out_of_reach(path, reason) || !is_still_the_reader()) {
		explicit_bzero(&held->keys, sizeof held->keys);
	}
	if (held->keys.count)
		return REASON_NONE;
	return reason == REASON_NO_KEY && has_changed_root() ? REASON_UNREADABLE_KEY : reason;
}

static bool map_page(void)
{
	struct held *page = pages_get(sizeof *page);

	if (page) {
		sys(madvise, page, sizeof *page, MADV_DONTDUMP);
		sys(madvise, page, sizeof *page, MADV_WIPEONFORK);
	}
	held = page;
	return page;
}

enum reason keyring_refresh(void)
{
	uint64_t now = clock_now();

	if (!held && !map_page())
		return REASON_MEMORY;
	if (now >= held->valid_until) {
		held->state = read_keys();
		held->valid_until = held->state == REASON_DESCRIPTORS ? 0 : now + REREAD_AFTER;
	}
	return held->state;
}

const struct keyring *keyring_current(void)
{
	static const struct keyring none;

	return keyring_refresh() ? &none : &held->keys;
}

/* The program's threads take turns. */
static void in_turn(void (*action)(void))
{
	static struct pid_lock turn;

	pid_lock(&turn);
	action();
	pid_unlock(&turn);
}

static void keep(void)
{
	if (held)
		held->valid_until = 0;
	if (keyring_refresh())
		return;
	held->kept = true;
	sys(madvise, held, sizeof *held, MADV_KEEPONFORK);
}

void keyring_keep(void)
{
	if (transport_any_can_leave_host())
		in_turn(keep);
}

static void wipe(void)
{
	explicit_bzero(held, sizeof *held);
	sys(madvise, held, sizeof *held, MADV_WIPEONFORK);
}

static void review(void)
{
	if (!held->keys.count || !is_still_the_reader())
		wipe();
}

void keyring_review(void)
{
	if (held)
		in_turn(review);
}

void keyring_wipe(void)
{
	if (held)
		in_turn(wipe);
}

/* For kernels before 4.14, which cannot wipe on fork. */
void keyring_forget(void)
{
	if (held && held->keys.count && !held->kept)
		wipe();
}
