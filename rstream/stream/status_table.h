/* This process's side of the status record and table (rstream/base/status.h). A row is changed with its stream's lock.
 */
#pragma once

#include "rstream/base/status.h"

extern struct status_record status_record;
/* Stands in when a stream has no row, so that the data path needs no test. */
extern struct status_row status_table_nowhere;

/* Once the settings are loaded. `error` is NULL, or says why they were refused. */
void status_table_start(const char *error);

/* While it is kept, the table outlasts its last row, so that short connections do not each make one. */
void status_table_keep(bool kept);
struct status_row *status_table_get(uint64_t inode);
void status_table_put(struct status_row **row);
/* The row's stream has begun a stay on a link, unless it had already. */
void status_table_enter(struct status_row *row, const struct transport *transport);
void status_table_count_wrong_proof(void);
/* It has let go of a link of this path, whether or not the stay began. */
void status_table_leave(struct status_row *row, enum path path, enum reason reason);

/* Says which object makes system calls that pass libc by. */
void status_table_name_inline_object(const char name[STATUS_OBJECT_SIZE], enum reason reason);

/* Gives up the table's descriptor; the rows stay valid, unseen. */
void status_table_hide(void);
/* The same for good, leaving the mark by which `fabsock status` knows of a seccomp filter. */
void status_table_fall_silent(void);
void status_table_forget(void);

/* A thread's own address picks its shard. */
static inline unsigned status_table_thread_hash(void)
{
	static THREAD_LOCAL char own;

	return (uintptr_t)&own * UINT64_C(0x9e3779b97f4a7c15) >> 32;
}

/* No lock. */
static inline void status_table_count_kernel(uint64_t bytes)
{
	unsigned shard = status_table_thread_hash() % STATUS_SHARDS;

	atomic_fetch_add_explicit(&status_record.kernel[shard].bytes, bytes, memory_order_relaxed);
}
