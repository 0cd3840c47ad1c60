#include "rstream/link/fabric/rings.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "rstream/base/limits.h"
#include "rstream/base/sys.h"

enum { MOST_SPARES = 8, WORDS_SIZE = sizeof(uint32_t) * 2 * RINGS_WORDS };

static size_t mapped_size(uint32_t window)
{
	return 2 * (size_t)window + WORDS_SIZE;
}

/* Where the key is ours to choose it is random, so that the peer of one link cannot guess another's. */
static int register_region(struct rings_pool *pool, void *start, size_t length, uint64_t access, struct fid_mr **region)
{
	size_t key_size = pool->attributes->mr_key_size;
	uint64_t key = 0;

	if (sys(getrandom, &key, sizeof key, 0) != sizeof key)
		return -EIO;
	key >>= key_size && key_size < sizeof key ? 8 * (sizeof key - key_size) : 1;
	return fi_mr_reg(pool->domain, start, length, access, 0, key, 0, region, NULL);
}

static void destroy(struct rings *rings)
{
	if (rings->local)
		fi_close(&rings->local->fid);
	munmap(rings->rx, mapped_size(rings->window));
	rings->library->free(rings);
}

static int create(struct rings_pool *pool, const struct library *library, uint32_t window, struct rings **created)
{
	struct rings *rings = library->calloc(1, sizeof *rings);

	if (rings)
		rings->rx = mmap(NULL, mapped_size(window), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (!rings || rings->rx == MAP_FAILED) {
		library->free(rings);
		return -ENOBUFS;
	}
	/* After a fork, copy-on-write would part our pages from the ones that the NIC uses. */
	sys(madvise, rings->rx, mapped_size(window), MADV_DONTFORK);
	sys(madvise, rings->rx, mapped_size(window), MADV_DONTDUMP);
	rings->library = library;
	rings->window = window;
	rings->tx = rings->rx + window;
	rings->sent_words = (uint32_t *)(rings->tx + window);
	rings->received_words = rings->sent_words + RINGS_WORDS;
	if (!pool->unregistered && pool->attributes->mr_mode & FI_MR_LOCAL) {
		struct fid_mr *region;
		int error =
			register_region(pool, rings->tx, window + WORDS_SIZE, FI_SEND | FI_RECV | FI_WRITE, &region);

		if (error) {
			destroy(rings);
			return error;
		}
		rings->local = region;
		rings->descriptor = fi_mr_desc(region);
	}
	*created = rings;
	return 0;
}

static struct rings *take_spare(struct rings_pool *pool, uint32_t window)
{
	for (struct rings **place = &pool->spare, *rings; (rings = *place); place = &rings->next) {
		if (rings->window == window) {
			*place = rings->next;
			pool->spare_count--;
			return rings;
		}
	}
	return NULL;
}

/* The receive ring gets a new key for each link, since the last peer still knows the old one. */
static int try_get(struct rings_pool *pool, const struct library *library, uint32_t window, struct rings **result)
{
	struct rings *rings = take_spare(pool, window);
	int error = rings ? 0 : create(pool, library, window, &rings);

	if (error)
		return error;
	if (!pool->unregistered)
		error = register_region(pool, rings->rx, window, FI_REMOTE_WRITE, &rings->remote);
	if (error)
		destroy(rings);
	else
		*result = rings;
	return error;
}

int rings_get(struct rings_pool *pool, const struct library *library, uint32_t window, struct rings **rings)
{
	int error = try_get(pool, library, window, rings);

	if (!error || !pool->spare)
		return error;
	rings_drop_spares(pool);
	return try_get(pool, library, window, rings);
}

void rings_put(struct rings_pool *pool, struct rings *rings)
{
	if (!pool->unregistered)
		fi_close(&rings->remote->fid);
	/* A large one would hold too much of the limit on locked memory. */
	if (pool->spare_count == MOST_SPARES || (rings->local && rings->window > LINK_WINDOW)) {
		destroy(rings);
		return;
	}
	/* The next peer could announce bytes that it never wrote, and so must find zeros. Pinned pages have to stay. */
	if (rings->local || sys(madvise, rings->rx, 2 * (size_t)rings->window, MADV_DONTNEED))
		memset(rings->rx, 0, 2 * (size_t)rings->window);
	rings->next = pool->spare;
	pool->spare = rings;
	pool->spare_count++;
}

void rings_drop_spares(struct rings_pool *pool)
{
	while (pool->spare)
		destroy(take_spare(pool, pool->spare->window));
}

uint64_t rings_remote_address(const struct rings_pool *pool, const struct rings *rings)
{
	return pool->attributes->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)rings->rx : 0;
}
