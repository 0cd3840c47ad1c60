/* Finds the streams of running processes: their sockets from the kernel, joined with their rows. */
#pragma once

#include "tools/process.h"
#include "tools/tcp_table.h"

struct found_stream {
	struct tcp_connection kernel;
	const struct process *process;
	struct status_row row; /* with only the reason, for a stream that has none */
};

struct census {
	uint64_t time;
	struct process *processes; /* by id */
	size_t process_count;
	struct found_stream *streams; /* by process, and then by inode */
	size_t count;
	struct tcp_table *tables;
	size_t table_count;
	bool incomplete; /* a process that was named could not be read */
	size_t denied; /* with none named: processes that may or may not run under fabsock */
};

/* Looks at the named processes, or with none all that run under fabsock. If `loud`, it says which it cannot read. */
struct census census_take(const struct pid_list *named, bool loud);
void census_free(struct census *self);
/* For qsort and bsearch. */
int census_compare_streams(const void *first, const void *second);
/* The other end of a stream, if that is in its network namespace. */
const struct tcp_connection *census_other_end(const struct census *self, const struct found_stream *stream);
