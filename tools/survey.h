/* Finds the streams of running processes: their sockets from the kernel, joined with rstream/base/status.h. */
#pragma once

#include "rstream/base/settings.h"
#include "tools/tcp_table.h"

struct surveyed_stream {
	struct tcp_connection kernel;
	pid_t pid;
	char program[16];
	struct transport transport;
	unsigned reason;
	uint64_t fast_sent, fast_received;
};

/* Starts zeroed. */
struct survey {
	struct surveyed_stream *streams; /* in the order of the calls, and then by inode */
	size_t count;
	struct tcp_table *tables;
	size_t table_count;
};

/*
 * Adds a process's streams. Returns 0, or -ESRCH, -EACCES for another user's process, -ENOEXEC for one without the
 * library, -EPROTO for one with another version's table, or -ENETUNREACH when its connections cannot be listed.
 */
int survey_add(struct survey *self, pid_t pid);
void survey_free(struct survey *self);
