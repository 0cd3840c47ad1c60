/* The kernel's TCP connections in a network namespace, from sock_diag. */
#pragma once

#include <sys/types.h>

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

struct tcp_connection {
	uint64_t inode;
	struct tuple tuple;
	uint64_t sent, received; /* the program's bytes only */
};

struct tcp_table {
	ino_t namespace;
	struct tcp_connection *connections; /* by inode; the caller frees them */
	size_t count;
};

/* The process's network namespace, or 0. */
ino_t tcp_namespace_of(pid_t pid);
/* Reads the connections of the process's namespace. Returns 0 or a negative errno. */
int tcp_table_read(struct tcp_table *table, pid_t pid);
const struct tcp_connection *tcp_table_find(const struct tcp_table *table, uint64_t inode);

/* For qsort and bsearch, on structures that begin with a 64-bit inode. */
int compare_inodes(const void *first, const void *second);
