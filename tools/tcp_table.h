/* The kernel's TCP connections in a network namespace, from sock_diag or else from /proc. */
#pragma once

#include <sys/types.h>

#include "rstream/peer/listing.h"

struct tcp_connection {
	uint64_t inode;
	struct tuple tuple;
	uint64_t sent, received; /* the program's bytes only */
	uint64_t queued;
	uint64_t cookie; /* names the socket also while it has no inode */
	uint32_t segments_sent, segments_received; /* those with data */
	uint32_t segment_size, shortest_round_trip; /* the time is in microseconds */
	bool listening;
};

struct tcp_table {
	ino_t namespace;
	struct tcp_connection *connections; /* by inode; the caller frees them */
	size_t count;
	int diag_error; /* with one, no bytes are counted */
};

/* The process's network namespace, or 0. */
ino_t tcp_namespace_of(pid_t pid);
/* A socket of the process's namespace, or a negative errno. */
int open_socket_beside(pid_t pid, int domain, int type, int protocol);
/* Reads the connections of the process's namespace. Returns 0 or a negative errno. */
int tcp_table_read(struct tcp_table *table, pid_t pid);
/* Adds the connections and the listeners that this sock_diag socket lists, in no order. */
int tcp_table_add_all(struct tcp_table *table, int diag);
/* Has a sock_diag socket report each TCP socket as it ends. It can list nothing then. */
int tcp_watch_endings(int diag);
/* Adds some of those that it has reported, without waiting. False when there are none. */
bool tcp_table_add_endings(struct tcp_table *table, int diag);
const struct tcp_connection *tcp_table_find(const struct tcp_table *table, uint64_t inode);

/* For qsort and bsearch, on structures that begin with a 64-bit inode. */
int compare_inodes(const void *first, const void *second);
