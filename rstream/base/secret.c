#include "rstream/base/secret.h"

#include <string.h>
#include <sys/mman.h>

#include "rstream/base/sys.h"

/* More than BLAKE2b or the key file's parser uses. */
enum { USED_STACK = 4096 };

bool secret_mark(void *pages, size_t size)
{
	sys(madvise, pages, size, MADV_DONTDUMP);
	return !sys(madvise, pages, size, MADV_DONTFORK);
}

void *secret_pages_get(size_t size)
{
	void *pages = pages_get(size);

	if (pages && !secret_mark(pages, size)) {
		pages_put(pages, size);
		return NULL;
	}
	return pages;
}

void secret_begin(void)
{
	lock(&pool_lock);
}

__attribute__((noinline)) void secret_end(void)
{
	char used[USED_STACK];

	explicit_bzero(used, sizeof used);
	unlock(&pool_lock);
}

void secret_copy(void *to, const void *from, size_t size)
{
	for (size_t i = 0; i < size; i++)
		((volatile uint8_t *)to)[i] = ((const volatile uint8_t *)from)[i];
}

bool secret_equal(const void *one, const void *other, size_t size)
{
	uint8_t difference = 0;

	for (size_t i = 0; i < size; i++)
		difference |= ((const volatile uint8_t *)one)[i] ^ ((const volatile uint8_t *)other)[i];
	return !difference;
}
