/* Finds the streams of running processes: their sockets from the kernel, joined with their rows. */
#pragma once

#include "tools/process.h"
#include "tools/tcp_table.h"

struct surveyed_stream {
	struct tcp_connection kernel;
	const struct process *process;
	struct status_row row; /* with only the reason, for a stream that has none */
};

struct survey {
	uint64_t time;
	struct process *processes; /* by id */
	size_t process_count;
	struct surveyed_stream *streams; /* by process, and then by inode */
	size_t count;
	struct tcp_table *tables;
	size_t table_count;
	bool incomplete; /* a process that was named could not be read */
	size_t denied; /* with none named: processes that may or may not run under fabsock */
};

/* Surveys the named processes, or with none all that run under fabsock. If `loud`, it says which it cannot read. */
struct survey survey_take(const struct pid_list *named, bool loud);
void survey_free(struct survey *self);
/* For qsort and bsearch. */
int survey_compare_streams(const void *first, const void *second);
/* The other end of a stream, if that is in its network namespace. */
const struct tcp_connection *survey_other_end(const struct survey *self, const struct surveyed_stream *stream);
