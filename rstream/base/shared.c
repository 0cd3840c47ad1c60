#include "rstream/base/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"

/* How many vacant header pages are tried, for one with free addresses behind it. */
enum { TRIES = 8 };

/* Addresses that once held shared memory, and now hold zeros. */
struct vacancies {
	struct lock lock;
	void **addresses;
	size_t count, size, turn;
};

static struct vacancies vacant_wholes = { .lock = LOCK_OF(RANK_SHARED_MEMORY) };
static struct vacancies vacant_headers = { .lock = LOCK_OF(RANK_SHARED_MEMORY) };
/* Only then is munlock called, which a service manager's filter may forbid. */
static _Atomic bool unlocking;

int shared_create(const char *name, size_t size)
{
	struct rlimit limit;

	/* Growing a file past the limit raises SIGXFSZ. */
	if (sys(prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) || limit.rlim_cur < size)
		return -EFBIG;

	int fd = HIDDEN(sys(memfd_create, name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	if (fd < 0)
		return fd;
	if (sys(fchmod, fd, 0600) || sys(ftruncate, fd, size) ||
	    sys(fcntl, fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)) {
		hidden_close(&fd);
		return -ENOMEM;
	}
	return fd;
}

/* Touching a file that can shrink, or that needs huge pages, may raise SIGBUS. */
static bool is_safe(int fd, size_t size)
{
	long seals = sys(fcntl, fd, F_GET_SEALS);
	struct statfs system;
	struct stat file;

	return seals >= 0 && seals & F_SEAL_SHRINK && !sys(fstatfs, fd, &system) && system.f_type == TMPFS_MAGIC &&
	       !sys(fstat, fd, &file) && (size_t)file.st_size == size;
}

/* Not through libc, where ThreadSanitizer would take a change of mapping for a write that races with those loads. */
static char *map(void *address, size_t size, int protection, int flags, int fd, size_t offset)
{
	long result = sys(mmap, address, size, protection, flags, fd, offset);

	if (result >= 0 && unlocking)
		sys(munlock, result, size);
	return result < 0 ? NULL : (char *)result;
}

static char *map_file(void *address, size_t size, int flags, int fd, size_t offset)
{
	char *memory = map(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | flags, fd, offset);

	if (memory)
		secret_mark(memory, size);
	return memory;
}

static char *map_zeros(void *address, size_t size, int flags)
{
	return map(address, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

static void vacate(struct vacancies *vacant, void *address, size_t size)
{
	if (!map_zeros(address, size, MAP_FIXED))
		return;
	lock(&vacant->lock);
	if (pages_reserve(&vacant->addresses, &vacant->size, (vacant->count + 1) * sizeof(void *)))
		vacant->addresses[vacant->count++] = address;
	unlock(&vacant->lock);
}

void *shared_map(int fd, size_t size)
{
	struct vacancies *vacant = &vacant_wholes;

	if (size > MAILBOX_LARGEST || !is_safe(fd, size))
		return NULL;

	lock(&vacant->lock);
	void *address = vacant->count ? vacant->addresses[--vacant->count] : NULL;

	unlock(&vacant->lock);
	if (!address && space_take_for_good(MAILBOX_LARGEST))
		address = map_zeros(NULL, MAILBOX_LARGEST, 0);
	if (!address || map_file(address, size, MAP_FIXED, fd, 0))
		return address;
	shared_unmap(address);
	return NULL;
}

void shared_unmap(void *memory)
{
	vacate(&vacant_wholes, memory, MAILBOX_LARGEST);
}

/* Maps all but the first page behind a vacant one, unless something else has moved in there. */
static bool map_behind(char *header, int fd, size_t size)
{
	size_t page = getpagesize();

	if (size <= page)
		return true;

	char *rest = map_file(header + page, size - page, 0, fd, page);

	if (rest && rest != header + page)
		sys(munmap, rest, size - page);
	return rest == header + page;
}

/* The newest is the likeliest to have room. The others take turns, so that none is passed over for good. */
static char *take_header(int fd, size_t size)
{
	struct vacancies *vacant = &vacant_headers;
	char *header = NULL;

	lock(&vacant->lock);
	for (size_t tries = 0; !header && tries < least(TRIES, vacant->count); tries++) {
		size_t index = tries ? vacant->turn++ % (vacant->count - 1) : vacant->count - 1;

		if (map_behind(vacant->addresses[index], fd, size)) {
			header = vacant->addresses[index];
			vacant->addresses[index] = vacant->addresses[--vacant->count];
		}
	}
	unlock(&vacant->lock);
	return header;
}

void *shared_map_rings(int fd, size_t size)
{
	if (!is_safe(fd, size) || !space_take(size, SPACE_SHARED))
		return NULL;

	char *header = take_header(fd, size);

	if (!header) {
		header = map_file(NULL, size, 0, fd, 0);
		if (!header)
			space_give(size, SPACE_SHARED);
		return header;
	}
	if (map_file(header, getpagesize(), MAP_FIXED, fd, 0))
		return header;
	shared_unmap_rings(header, size);
	return NULL;
}

void shared_unmap_rings(void *memory, size_t size)
{
	size_t page = getpagesize();

	if (size > page)
		sys(munmap, (char *)memory + page, size - page);
	vacate(&vacant_headers, memory, page);
	space_give(size, SPACE_SHARED);
}

void shared_stay_unlocked(void)
{
	unlocking = true;
}

void shared_forget(void)
{
	vacant_wholes = vacant_headers = (struct vacancies){ .lock = LOCK_OF(RANK_SHARED_MEMORY) };
	space_forget();
}
