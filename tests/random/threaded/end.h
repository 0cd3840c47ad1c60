/* What the threads of one end share. */
#pragma once

#include "tests/random/threaded/board.h"

extern struct board *board;
extern int board_descriptor;
extern unsigned me;

struct worker {
	pthread_t thread;
	struct side *side;
	unsigned index; /* its lane or its log */
	uint64_t dice;
	int fd; /* kept until a call finds it closed */
	int set; /* -1 until it waits in epoll */
	enum wait_way wait_way;
	_Atomic int signals_queued, signals_taken;
	_Atomic uint32_t done;
};

/* This end of a stream. */
struct side {
	unsigned stream, worker_count;
	_Atomic int fd;
	_Atomic bool closing;
	struct worker workers[MAX_WRITERS + MAX_READERS];
};

/* A stream's descriptors have numbers that nothing else takes, so a call on a closed one can only fail. */
enum { NUMBERS_PER_STREAM = MAX_ACTS + 2 };

static inline int first_number(unsigned stream)
{
	return 400 + stream * NUMBERS_PER_STREAM;
}

#define SIGNAL_OF(way) ((way) == SIGNAL_QUEUES ? SIGRTMIN : ((const int[]){ SIGUSR1, SIGUSR2, SIGALRM })[way])

void workers_handle_signals(void);
void workers_start(struct side *side);
/* Interrupts them until they have all found the descriptor closed. */
void workers_interrupt(struct side *side);
void workers_join(struct side *side);
/* One call that does not block, for a handler or a child. */
void write_aside(const struct side *side, unsigned lane);
void read_aside(const struct side *side);

void act_on(struct side *side, const struct act *act);
/* Makes the library hand the stream back for good. */
void escape(const struct side *side, unsigned way);
/* Puts a file in the descriptor's place on which every call gives EBADF. */
void cover(int fd);
/* Waits while the stream's upgrade is under way. It need not succeed: the tally shows whether enough of them do. */
void await_upgrade(int fd, uint64_t deadline);
