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

__attribute__((noinline)) void secret_wipe_traces(size_t stack)
{
	explicit_bzero(__builtin_alloca(stack), stack);
	/* A caller expects none of these to be kept. */
#if defined(__x86_64__)
	__asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n xorps %%xmm\\n, %%xmm\\n\n .endr"
			 :
			 :
			 : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
			   "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
#elif defined(__aarch64__)
	__asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
			 "movi v\\n\\().16b, #0\n .endr"
			 :
			 :
			 : "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v16", "v17", "v18", "v19", "v20", "v21",
			   "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31");
#endif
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
