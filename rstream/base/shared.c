#include "rstream/base/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"

static struct {
	struct lock lock;
	void **addresses;
	size_t count, size;
} vacant;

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

/* Not through libc, where ThreadSanitizer would take a change of mapping for a write that races with the glances. */
static void *map(void *address, size_t size, int protection, int flags, int fd)
{
	long result = sys(mmap, address, size, protection, flags | (address ? MAP_FIXED : 0), fd, 0);

	return result < 0 ? MAP_FAILED : (void *)result;
}

static void *map_nothing(void *address)
{
	return map(address, SHARED_LARGEST, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
}

void *shared_map(int fd, size_t size)
{
	if (size > SHARED_LARGEST || !is_safe(fd, size))
		return NULL;

	lock(&vacant.lock);
	void *address = vacant.count ? vacant.addresses[--vacant.count] : map_nothing(NULL);

	unlock(&vacant.lock);
	if (address == MAP_FAILED)
		return NULL;
	if (map(address, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd) == MAP_FAILED) {
		shared_unmap(address);
		return NULL;
	}
	madvise(address, size, MADV_DONTFORK);
	return address;
}

void shared_unmap(void *memory)
{
	if (map_nothing(memory) == MAP_FAILED)
		return;
	lock(&vacant.lock);
	if (pages_reserve(&vacant.addresses, &vacant.size, (vacant.count + 1) * sizeof(void *)))
		vacant.addresses[vacant.count++] = memory;
	unlock(&vacant.lock);
}

void shared_forget(void)
{
	vacant = (typeof(vacant)){ 0 };
}
