/* memcpy for an application's bytes. libc's leaves up to 1 KiB of them in vector registers, which a core dump holds. */
#pragma once

#include <stddef.h>
#include <string.h>

/* Returns the end of the copy. */
static inline void *payload_copy(void *to, const void *from, size_t length)
{
	char *end = (char *)to + length;

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) &&                          \
	!defined(__clang_analyzer__)
	enum { STEP = 16, LONGEST_BY_STEPS = 256 };

	if (length < STEP) {
		memcpy(to, from, length);
	} else if (length > LONGEST_BY_STEPS) {
		__asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
	} else {
		/* The last step may overlap the one before it. */
		for (size_t next = 0; next < length; next += STEP) {
			size_t at = next < length - STEP ? next : length - STEP;

			__asm__ volatile("movups (%0), %%xmm0\n movups %%xmm0, (%1)\n xorps %%xmm0, %%xmm0"
					 :
					 : "r"((const char *)from + at), "r"((char *)to + at)
					 : "xmm0", "memory");
		}
	}
#else
	memcpy(to, from, length);
#endif
#ifdef __aarch64__
	__asm__ volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7\n movi v\\n\\().16b, #0\n .endr"
			 :
			 :
			 : "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "memory");
#endif
	return end;
}
