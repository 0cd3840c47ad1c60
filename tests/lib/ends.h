/* For the random testers: a driver runs its own program again as the two ends, which share a board with it. */
#pragma once

#include "tests/lib/namespaces.h"

/* Replaces the process by "PROGRAM ROLE BOARD_FD END". */
_Noreturn void exec_end(const char *preload, char *role, int board_fd, unsigned end);
/* NULL, or why the word does not reach the value. An end of 0 is not watched. */
const char *ends_await(const pid_t ends[2], _Atomic uint32_t *word, uint32_t value, uint64_t deadline);

/* On the board. End 0 accepts, and end 1 connects. */
struct listeners {
	int fds[FAMILY_COUNT];
	uint16_t ports[FAMILY_COUNT];
};

/* Each end has the role "act", and a process group of its own. */
void ends_start(pid_t ends[2], const char *preload, int board_fd, struct listeners *listeners);
void ends_stop(pid_t ends[2]);
/* Falls back to IPv4. */
int connect_to_other(const struct listeners *listeners, unsigned me, enum family family);

/* Runs the job in so many children at once, and returns whether all were content. */
bool run_jobs(unsigned count, void (*job)(void));
/* NEVER for 0. */
uint64_t deadline_after(uint64_t seconds);
