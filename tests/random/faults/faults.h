/* In each round, two ends stream the pattern over new connections, and the driver does one of them harm. */
#pragma once

#include "tests/lib/ends.h"
#include "tests/lib/ways.h"

enum { MOST_STREAMS = 64 };

struct plan {
	uint64_t dice;
	unsigned streams;
	bool writes[2];
	bool threaded; /* a blocking thread for each direction, instead of one loop around poll */
	uint32_t largest; /* read or write */
};

/* All of a stream's state at one end is here, so that it survives exec and can be judged after a kill. */
struct report {
	int fd;
	_Atomic uint64_t offered, written, received; /* `offered` includes a write that has not returned */
	_Atomic int error; /* the first that a read or a write gave */
	_Atomic bool wrong_bytes, write_over, read_over, went_fast;
	_Atomic bool hand_back; /* the driver's request */
};

struct requests {
	_Atomic bool stop_writing, exec, exec_plain;
};

struct board {
	_Atomic uint32_t started, connected[2], finished[2]; /* rounds */
	_Atomic uint32_t supervisor_fd, supervised;
	int listener;
	uint16_t port;
	struct plan plan;
	struct requests requests[2];
	struct report reports[2][MOST_STREAMS];
};

_Noreturn void end_main(int board_fd, unsigned end, bool resume);

/* Makes a process's system calls fail through a seccomp filter that is installed before the interposer is loaded. */
struct supervisor;

/* In the child, before exec; it returns once the parent has called supervisor_start. */
void supervisor_submit(struct board *board);
/* NULL where the kernel cannot do it. */
struct supervisor *supervisor_start(struct board *board, pid_t child);
/* From now on, one call in `rarity` fails; none for 0. Returns how many have failed since the last change. */
unsigned supervisor_fail(struct supervisor *supervisor, unsigned rarity, bool only_memory);
/* Call it once the child is dead. */
void supervisor_stop(struct supervisor *supervisor);

enum cut { CUT_CONTROL, CUT_RESET, CUT_SILENCE };

/* Cuts the sockets that the child has besides its streams and listeners, and returns how many. */
unsigned cut_sockets(pid_t child, enum cut cut, const struct report *streams, unsigned stream_count);
