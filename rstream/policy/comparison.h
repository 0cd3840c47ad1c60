/*
 * One stream's first moments on a bundled transport, beside its last ones on the kernel. With few streams to a peer
 * only spinning can gain, and whether it does shows long before the governor's account has filled.
 */
#pragma once

#include "rstream/policy/cost.h"

/* Zeroed, it is over. */
struct comparison {
	uint64_t since, calls; /* the period that is being counted began then, after so many calls */
	uint64_t kernel_rate; /* calls a second; 0 while the stream is still there */
	struct write_cost cost;
};

/* `calls` are all that the stream has made, on either path. */
static inline struct comparison comparison_begin(uint64_t calls, uint64_t now)
{
	return (struct comparison){ .since = now, .calls = calls };
}

/*
 * For a stream on a link, with its cost since the last call and how many `streams` its peer has: whether it has turned
 * out dear and no faster. The first call ends its time on the kernel.
 */
bool comparison_is_lost(struct comparison *comparison, uint64_t calls, struct write_cost cost, unsigned streams,
			uint64_t now);
