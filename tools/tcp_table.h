/* The kernel's TCP connections in a network namespace, from sock_diag or else from /proc. */
#pragma once

#include <sys/types.h>

#include "rstream/peer/listing.h"

struct tcp_connection {
	uint64_t inode;
	struct tuple tuple;
	uint64_t sent, received; /* the program's bytes only */
	uint64_t queued;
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
const struct tcp_connection *tcp_table_find(const struct tcp_table *table, uint64_t inode);

/* For qsort and bsearch, on structures that begin with a 64-bit inode. */
int compare_inodes(const void *first, const void *second);
