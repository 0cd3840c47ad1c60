/* The memory that a driver shares with one pair of ends. What a thread has written and read outlives its process here.
 */
#pragma once

#include "tests/lib/ends.h"
#include "tests/random/threaded/plan.h"

/*
 * Each source of a flow's bytes has a lane of its own. A byte's top bits name its lane, so the reader's bytes can be
 * sorted by source however the writes were interleaved.
 */
enum { LANE_OF_HANDLER = MAX_WRITERS, LANE_OF_CHILD, LANES, LANE_SHIFT = 6, LANE_SIZE = 1 << 19 };
enum { LOG_OF_CHILD = MAX_READERS, LOGS, LOG_SIZE = 1 << 20, MAX_READS = 4096 };

/* All that one reader got, and where each of its reads ended. */
struct log {
	uint32_t ends[MAX_READS];
	uint8_t bytes[LOG_SIZE];
};

struct flow {
	_Atomic uint32_t offered[LANES], sent[LANES]; /* before a call, and by its result */
	_Atomic uint32_t reads[LOGS], received;
	_Atomic uint32_t bypassed; /* the most that the readers were seen to be ahead of the kernel's count */
	_Atomic unsigned writers_done, readers_done, clean_ends;
	_Atomic int read_error, write_error;
	_Atomic bool in_handler;
};

/* Zeroed for each script. */
struct progress {
	_Atomic uint32_t connected, ready, phase, pieces, acts_done, finished;
	_Atomic unsigned acts, fast_acts; /* those done by an end, and those of them on a stream that had a link */
	_Atomic pid_t pids[2];
	struct flow flows[MAX_STREAMS][2]; /* by the writing end */
};

struct board {
	_Atomic uint32_t started; /* scripts */
	struct listeners listeners;
	struct plan plan;
	struct progress now;
	uint8_t lanes[LANES][LANE_SIZE];
	struct log logs[MAX_STREAMS][2][LOGS];
};

/* Waits for the turn of an act, or of the ending after the last, and for the traffic before it. Opens its phase. */
void board_take_turn(struct board *board, unsigned act);

/* NULL, or which promise of TCP the finished script has broken. A fabric may reset the streams of a killed process. */
const char *verdict_on(const struct board *board, bool kill_may_reset);
/* NULL, or how the subject differs from the reference where TCP leaves no choice. */
const char *verdict_beside(const struct board *subject, const struct board *reference, bool kill_may_reset);
void verdict_print_flows(const struct board *board, FILE *out);

/* Runs one end until it is killed. */
_Noreturn void end_main(int board_fd, unsigned end);
