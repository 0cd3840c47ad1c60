/*
 * A threaded script. Threads at both ends write and read a few streams, while the ends' main threads take turns at acts
 * that must not harm a byte. Then one end brings about the ending. Each act opens a phase, in which every writer sends
 * one piece, so that acts meet traffic without anybody sleeping.
 */
#pragma once

#include "tests/lib/ways.h"

enum { MAX_STREAMS = 32, MAX_ACTS = 7, MAX_WRITERS = 2, MAX_READERS = 3, LARGEST_SHARE = 400000 };

enum act_kind {
	ACT_SIGNAL,
	ACT_DUPLICATE,
	ACT_STOP,
	/* From here on, an act may start a replay. */
	ACT_HAND_BACK,
	ACT_FORK,
	ACT_PROCESS,
	ACT_ESCAPE,
	ACT_UPGRADE,
	ACT_KINDS,
};

enum { SIGNAL_INTERRUPTS, SIGNAL_RESTARTS, SIGNAL_WRITES, SIGNAL_QUEUES };
enum { DUPLICATE_OVER_ITSELF, DUPLICATE_AND_CLOSE_COPY, DUPLICATE_AND_CLOSE, DUPLICATE_AND_COVER };
enum { FORK_IDLES, FORK_CLOSES, FORK_WRITES, FORK_READS };
enum { PROCESS_FAILS_EXEC, PROCESS_SETS_GROUP };
enum { ESCAPE_PASSES, ESCAPE_OPENS_FILE, ESCAPE_NESTS, ESCAPE_SETS_ASYNC, ESCAPE_WAYS };

struct act {
	uint8_t kind, way, end, stream;
	uint8_t yields; /* between opening its phase and acting */
	uint32_t stall; /* of a stop, in microseconds at most */
};

enum ending {
	END_SHUTDOWN,
	END_CLOSE,
	/* From here on, the leaver's threads are still at work. */
	END_CLOSE_UNDER,
	END_COVER_UNDER,
	/* From here on, the leaver dies. */
	END_EXIT,
	END_QUICK_EXIT,
	END_EXEC,
	END_KILL,
};

enum pace {
	PACE_EAGER,
	PACE_LAZY, /* a few calls in each phase */
	PACE_HELD, /* not before the ending is over */
	PACE_LATE, /* not before `late_phase` is well under way */
};

/* What goes one way on a stream. */
struct flow_plan {
	uint8_t writers, readers, pace;
	uint32_t share; /* bytes from each writer */
	uint32_t start; /* in the lanes, so that no two flows look alike */
};

struct stream_plan {
	struct flow_plan from[2];
	bool nonblocking[2], small_buffers;
};

struct plan {
	uint64_t seed;
	enum family family;
	enum ending ending;
	unsigned stream_count, act_count, leaver, yields, late_phase;
	unsigned aftermath; /* the survivor's way of escape after a kill, or ESCAPE_WAYS */
	bool lingers; /* an exit handler waits for the bytes that are still to come */
	bool cold; /* the traffic does not wait for the upgrade */
	struct act acts[MAX_ACTS];
	struct stream_plan streams[MAX_STREAMS];
};

enum { WITHOUT_CLOSE_UNDER = 1 << ACT_UPGRADE };

struct plan_limits {
	uint64_t streams; /* 0 for one to three; otherwise from a quarter of this to all of it */
	uint64_t mortal; /* scripts in a thousand */
	uint64_t without; /* a bit for each kind of act that becomes an upgrade, and WITHOUT_CLOSE_UNDER */
};

void plan_generate(struct plan *plan, uint64_t seed, const struct plan_limits *limits);
void plan_print(const struct plan *plan, FILE *out);

static inline bool is_abrupt(const struct plan *plan)
{
	return plan->ending >= END_CLOSE_UNDER;
}

static inline bool is_mortal(const struct plan *plan)
{
	return plan->ending >= END_EXIT;
}

/* Phase 0 is open from the start, and act N opens phase N + 1. */
static inline unsigned ending_phase(const struct plan *plan)
{
	return plan->act_count + 1;
}

static inline unsigned last_phase(const struct plan *plan)
{
	return plan->act_count + 2;
}
