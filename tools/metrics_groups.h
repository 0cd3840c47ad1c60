/* Sorts the figures of running processes into groups, each of which gets one set of labels in `fabsock metrics`. */
#pragma once

#include "tools/census.h"
#include "tools/metrics_history.h"

/* Which figures a group has. */
enum {
	HAS_TRAFFIC = 1 << 0,
	HAS_KERNEL_BYTES = 1 << 1,
	HAS_PROOFS = 1 << 2,
	HAS_STREAMS = 1 << 3,
	HAS_STATE = 1 << 4,
	HAS_RELEASE = 1 << 5,
};

/* For ports that have no slot, and for processes that have no table. */
enum { KEY_OTHER = TOTALS_SERVED | TOTALS_CALLED };

struct metric_group {
	pid_t pid; /* 0 unless it is one process */
	struct subject subject;
	const char *release;
	unsigned has;
	struct status_totals totals;
	uint32_t streams[PATH_COUNT + 1][REASON_COUNT + 1];
	uint32_t processes, off, refused;
};

struct metric_groups {
	struct metric_group *items; /* the caller frees them */
	size_t count;
};

struct metric_groups groups_by_process(const struct census *census);
/* One for each program, for each release that it runs under, and for each port that it serves or calls. */
struct metric_groups groups_by_service(const struct census *census, struct metrics_history *history);
