/*
 * One direction of one epoch, as a writer and a reader that use the hand-back core as epoch.c and replay.c do.
 * Each move is at most one access to what they share, so the orders of the moves are all the interleavings there are.
 * A byte's value is its offset in the stream.
 */
#pragma once

#include "rstream/link/shm.h"
#include "rstream/stream/handback.h"

enum { WINDOW = 2, MOST_BYTES = 4, MOST_NOTICES = 4 };

struct party {
	struct shm_link shm; /* on a fabric, only its `link` is used */
	struct handback state;
	struct notice notices[MOST_NOTICES]; /* on their way to the other; on shared memory, the first is the board */
	uint8_t notice_count;
	uint32_t told;
	bool leaving, frozen, orphaned, dead;
};

enum ending { GOING_ON, ENDED_CLEANLY, ENDED_IN_RESET };

struct world {
	struct party writer, reader;
	struct {
		uint8_t bytes[MOST_BYTES + WINDOW], sent, read;
		bool finished;
	} anchor;
	struct {
		uint8_t delivered, credited;
		bool cut;
	} fabric;
	struct shm_bounds bounds; /* what the reader's freeze returned */
	uint8_t written, read, replayed;
	bool on_shm, anchor_only;
	enum ending ending;
	const char *wrong;
	union {
		struct shm_header header;
		uint8_t bytes[SHM_HEADER_SIZE + 2 * WINDOW];
	} memory;
};

extern struct world world;

struct move {
	const char *name;
	void (*make)(void); /* changes nothing when the move is not possible */
	bool optional; /* progress must not depend on it */
};

extern const struct move moves[];
extern const unsigned move_count;

void world_begin(bool on_shm);
