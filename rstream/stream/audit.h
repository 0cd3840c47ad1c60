/*
 * The library counts the bytes that it sees pass an anchor, and compares that with the kernel's counters whenever an
 * offset matters. They differ where calls pass libc by, or where the kernel does not count. With the stream's lock.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/protocol/epoch.h"

struct stream;

/* A fork child keeps it. */
struct audit {
	_Atomic uint64_t seen[2];
	bool had_other_holders; /* whose bytes only the kernel has counted */
};

/* No lock. A call in the kernel counts its bytes before it leaves `kernel_calls`. */
static inline void audit_count(struct audit *audit, enum direction direction, uint64_t bytes)
{
	atomic_fetch_add_explicit(&audit->seen[direction], bytes, memory_order_relaxed);
}

/* Before a search: why this kernel cannot carry a stream to a link and back, if it cannot. */
enum reason audit_kernel(struct stream *stream);
/* Whether a link may take over at the offset that the kernel gives. If not, the stream has begun to leave. */
bool audit_start(struct stream *stream, enum direction direction, uint64_t offset);
