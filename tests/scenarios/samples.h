/* Many samples of one kind, each in a process of its own, and the ways in which a stream can leave the library. */
#pragma once

#include "tests/scenarios/scenario.h"

/* Far more than a call needs on a loaded machine, and far less than TCP takes to give a peer up. */
#define A_FEW_SECONDS (8 * SECOND)

/* Starts `count` samples at once. One that fails says its number. */
void start_samples(void (*sample)(int number), int count);
/* Waits for every child and orphan, and checks that all are content. */
void await_samples(void);
void side_by_side(void (*sample)(int number), int count);

/* Whether streams go over libfabric, where a killed peer's stream ends with a reset. */
bool is_on_fabric(void);

/* Writes the pattern from its beginning for as long as that does not block, and returns the count. */
uint64_t fill(int fd);
/* Waits in this way for the connection to fail, and checks that it has timed out. POLLOUT goes on writing. */
void expect_timeout(int fd, enum wait_way way, short events);

/* A peer that reads nothing until the shared word says how much of the pattern to expect, and then echoes. */
extern _Atomic uint32_t *promised;
void read_what_is_promised(int fd);
int open_to_late_reader(void);

/* Makes a system call fail with EPERM. The interposer does not see the filter, as with a container's profile. */
void deny(unsigned number, unsigned flags);

struct way_out {
	const char *name;
	/* Returns a descriptor that gives the rest of the stream. It may return in a child. */
	int (*take)(int fd);
	/* Nothing of the library is left to settle with a host that is out of reach, so it may reset the stream. */
	bool final;
};

enum { WAYS_OUT = 15 };
extern const struct way_out ways_out[WAYS_OUT];

/*
 * A conversation with a peer that falls silent while each end has bytes that the other has not read. The peer runs
 * `converse`. The caller waits for LOAD bytes, silences the peer, and calls the other two; between them it goes on.
 * leave_in_silence returns the way's descriptor, or -1 after a reset.
 */
void converse(int fd);
int leave_in_silence(int fd, const struct way_out *way);
void expect_whole_conversation(int source);
