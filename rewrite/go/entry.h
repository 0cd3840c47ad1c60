/* From the stub of a site in Go into the library. A goroutine's stack is too small, so each thread has one of ours. */
#pragma once

#include "rewrite/rewriter.h"

/* The registers at the site, as go_entry has pushed them. */
struct go_frame {
	struct site_call call;
	long r12, r13;
	const uint8_t *resume; /* the site, or the instruction after it once the call has been made */
	void *stack;
};

/* Jumped to with the site's address in rcx. Keeps the integer registers as the instruction does. */
void go_entry(void) __attribute__((visibility("hidden")));
/* Before the first call. */
bool go_entry_prepare(void);
