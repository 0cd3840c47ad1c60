/*
 * In each round, two new processes on two hosts talk over many streams. They fall quiet, so that TCP has no cause for a
 * reset. Then one of them, the writer, writes a last piece to each stream and leaves, and the other reads to the end.
 */
#pragma once

#include "tests/lib/ends.h"
#include "tests/random/mass/network.h"

enum { MASS_STREAMS = 16000, LONGEST_PIECE = 8192 };

enum step { STEP_TALK = 1, STEP_FILL_TABLE, STEP_QUIET, STEP_LAST };

/* What the writer does after its last writes. */
enum exit_way { WAY_STAY, WAY_EXIT, WAY_QUICK_EXIT, WAY_KILL, WAY_ABORT, WAY_STOP, EXIT_WAYS };
/* And with each stream, right after the write. */
enum close_way { CLOSE_NOT, CLOSE_EACH, CLOSE_SHUTDOWN, CLOSE_WAYS };

struct mass_plan {
	uint64_t dice;
	unsigned streams, piece, last_piece; /* the pieces' largest sizes */
	unsigned descriptors; /* each end's limit, or 0 */
	unsigned user_timeout; /* in milliseconds, or 0 */
	bool keep_alive;
	uint16_t port;
	enum host writer, filler; /* the second opens descriptors until it has none left, if that step comes */
	enum close_way close_way;
	enum exit_way exit_way;
};

struct mass_stream {
	_Atomic uint64_t offered, written, received; /* `offered` includes a write that has not returned */
	_Atomic int error;
	_Atomic enum reason reason; /* at a read's error */
	_Atomic bool wrong_bytes, ended, fast;
	_Atomic bool closing; /* inside close or shutdown */
};

struct mass_end {
	_Atomic uint32_t step; /* the last that it has taken; for STEP_LAST, finished */
	_Atomic uint32_t fast, last_writes; /* counts of streams */
	_Atomic bool exiting;
	struct mass_stream streams[MASS_STREAMS];
};

struct mass_board {
	struct mass_plan plan;
	_Atomic uint32_t listening, step;
	_Atomic bool slowly;
	struct mass_end ends[2];
};

_Noreturn void mass_end_main(int board_fd, enum host host);
