/* The ways in which fabsock status prints what it has found. */
#pragma once

#include "rstream/base/log.h"
#include "tools/census.h"

struct stream_figures {
	uint64_t fast_bytes, kernel_bytes, queue, memory;
	double send_rate, receive_rate;
};

struct shown_stream {
	const struct process *process;
	char local[ENDPOINT_NAME_SIZE], peer[ENDPOINT_NAME_SIZE], path[TRANSPORT_NAME_SIZE];
	unsigned reason;
	struct stream_figures traffic;
	double age; /* seconds since it was first busy; negative if that is unknown */
};

/* What has passed the filters. */
struct view {
	struct shown_stream *streams;
	size_t count;
	const struct process **processes;
	size_t process_count;
	bool json;
};

void view_streams(const struct view *view);
/* Sorts the streams. */
void view_summary(const struct view *view);
void view_processes(const struct view *view);
