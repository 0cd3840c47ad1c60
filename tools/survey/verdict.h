/*
 * What fabsock, with default settings, would do for a service. It plays the observed traffic to the library's own
 * policy, and so has none of its thresholds. Pure.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "tools/program.h"

enum peer_place { PLACE_NAMESPACE, PLACE_CONTAINER, PLACE_HOST };

/* Of a connection that was open throughout the watch. */
#define LASTING_LIFE UINT32_MAX

struct observation {
	enum peer_place place;
	enum obstacle obstacle; /* at either end */
	bool preloaded; /* each end that can be seen has the library */
	bool forks; /* processes come and go with the connections */
	double calls, bytes; /* a second, at one end */
	uint32_t life; /* in calls: of the connection that the median call belongs to */
	unsigned open, pairs; /* connections, and the pairs of processes that they join */
	unsigned cores;
	uint64_t round_trip;
	double cpu, kernel_cpu; /* in cores; both are 0 if too little was used to tell */
};

enum finding {
	FINDING_GAIN,
	FINDING_COMPUTES, /* it would move, and gain next to nothing */
	FINDING_PRELOADED,
	FINDING_QUIET,
	FINDING_OBSTACLE,
	FINDING_SHORT,
	FINDING_GOVERNED,
};

struct judgement {
	enum finding finding;
	enum path path; /* that its streams would take, without RDMA */
	enum reason reason; /* with FINDING_GOVERNED */
	double least_gain, most_gain; /* in requests for the same CPU time; 0 if unknown */
};

struct judgement survey_judge(const struct observation *seen);

/* What one direction of a connection has carried. */
struct segment_count {
	uint64_t segments, bytes;
};

/* Guesses the reads and writes at one end. */
uint64_t survey_calls(struct segment_count sent, struct segment_count received, uint32_t segment_size);
/* The library also counts a large transfer as many calls. */
uint64_t survey_heat(uint64_t calls, uint64_t bytes);
