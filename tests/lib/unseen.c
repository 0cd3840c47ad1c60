#include "tests/lib/unseen.h"

#include <stdlib.h>
#include <sys/mman.h>

long (*unseen_call)(long a, long b, long c, long d, long e, long f, long number);

__attribute__((constructor)) static void unseen_make_call(void)
{
#if defined(__x86_64__)
	/* endbr64; mov 8(%rsp), %rax; mov %rcx, %r10; syscall; ret */
	static volatile uint8_t code[] = { 0xf3, 0x0f, 0x1e, 0xfa, 0x48, 0x8b, 0x44, 0x24,
					   0x08, 0x49, 0x89, 0xca, 0x0f, 0x05, 0xc3 };
#else
	/* mov x8, x6; svc 0; ret */
	static volatile uint32_t code[] = { 0xaa0603e8, 0xd4000001, 0xd65f03c0 };
#endif
	char *page = mmap(NULL, sizeof code, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (page == MAP_FAILED)
		abort();
	for (size_t i = 0; i < sizeof code; i++)
		page[i] = ((const volatile char *)code)[i];
	__builtin___clear_cache(page, page + sizeof code);
	if (mprotect(page, sizeof code, PROT_READ | PROT_EXEC))
		abort();
	unseen_call = (typeof(unseen_call))page;
}
