/* Watches the host's TCP sockets and the processes that hold them, through /proc and sock_diag. It only reads. */
#pragma once

#include "tools/process.h"
#include "tools/program.h"
#include "tools/tcp_table.h"
#include "tools/tree.h"

struct cpu_ticks {
	uint64_t user, kernel; /* with those of the children that have ended */
};

struct watched_process {
	struct tree_key key;
	pid_t pid;
	ino_t namespace;
	unsigned first_round, last_round;
	uint64_t inode_sum; /* of its sockets */
	bool restless; /* its sockets have changed */
	bool holds; /* a TCP socket; the next three are known only then */
	char program[PROGRAM_NAME_SIZE]; /* any bytes */
	struct cpu_ticks first, last;
	bool busy, examined; /* one of its sockets has carried bytes; the rest is known once it is examined */
	struct reach reach;
	char *unit; /* of systemd, or NULL */
};

struct watched_socket {
	struct tree_key key;
	ino_t namespace;
	struct tcp_connection first, last; /* `first` is zeroed for one that began during the watch */
	unsigned last_round;
	bool ending_heard;
	struct watched_process **holders;
	size_t holder_count;
};

struct watch_result {
	struct tree sockets, processes;
	unsigned rounds;
	double seconds;
	double heard_seconds; /* for how long the ends of connections were heard */
	size_t denied; /* processes that may not be read */
	size_t unlisted; /* network namespaces whose sockets cannot be listed */
	bool deaf; /* in some the kernel does not report the ends of connections */
};

/* The records last as long as the process. */
struct watch_result watch_host(uint64_t duration);
/* Reads its files and its unit, unless that is done. */
void watch_examine(struct watched_process *process);
