/*
 * What one run of `fabsock metrics` leaves for the next, so that a total neither falls when one of the families in it
 * ends, nor counts anything twice. docs/formats/status.md describes the file.
 */
#pragma once

#include "tools/process.h"

/* What a total is about. Unused bytes are zero. */
struct subject {
	char program[PROGRAM_NAME_SIZE]; /* as a label's value, with its quotes */
	uint64_t key; /* of rstream/base/totals.h; 0 for the program as a whole */
};

struct history_entry {
	uint64_t family; /* whose last reading this is; 0 for the total of all families */
	struct subject subject;
	uint64_t age; /* runs since it was last seen */
	struct status_totals totals;
};

struct metrics_history {
	struct history_entry *entries;
	size_t count;
	const char *path;
	int lock;
};

/* Waits for any other run that has the file, or exits. With no path, nothing is read or saved. */
struct metrics_history metrics_history_open(const char *path);
/* Adds to the subject's total what the family has counted since its last reading. */
void metrics_history_add(struct metrics_history *self, uint64_t family, const struct subject *subject,
			 const struct status_totals *reading);
/* Exits on failure. Other runs go on waiting until it is closed. */
void metrics_history_save(struct metrics_history *self);
void metrics_history_close(struct metrics_history *self);
