/*
 * Sorts what was watched into services: a listener here, or an address and port on another host. A service has a row
 * for each place that its clients are in, and for each obstacle among them.
 */
#pragma once

#include "rstream/base/log.h"
#include "tools/survey/verdict.h"
#include "tools/survey/watch.h"

enum service_side { SIDE_SERVER, SIDE_CLIENT, SIDES };

struct process_set {
	struct watched_process **processes;
	size_t count;
};

struct survey_row {
	char service[ENDPOINT_NAME_SIZE];
	ino_t namespace; /* of the listener, or of the clients of one on another host */
	struct process_set sides[SIDES]; /* either is empty if it cannot be seen */
	const struct watched_process *culprit; /* that has the obstacle */
	bool has_peers;
	double opened; /* connections a second */
	struct observation seen;
	struct judgement judgement;
};

/* The busiest come first. They last as long as the process. */
struct survey_row *rows_make(const struct watch_result *watch, size_t *count);
