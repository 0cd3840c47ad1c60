/* The TCP sockets that /proc/net/tcp or tcp6 lists, for where sock_diag cannot be asked. One thread at a time. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

enum { LISTING_IPV4, LISTING_IPV6, LISTING_FAMILIES };

struct listed_socket {
	struct tuple tuple;
	uint32_t state;
	uint32_t uid; /* as our user namespace numbers it */
	uint64_t inode;
};

/* Starts zeroed. */
struct listing {
	struct listed_socket *sockets;
	size_t count, size;
	uint64_t read_at; /* when the reading began; a connection that was open by then is in it */
	uint64_t rested_at;
};

/* Opens this thread's file: a hidden descriptor, or a negative errno. */
int listing_open(unsigned family);
/* Reading walks all of the kernel's sockets, so it may take only a small share of the time. */
bool listing_is_rested(const struct listing *listing);
void listing_read(struct listing *listing, int fd);
/* The socket that has these addresses and ports, or NULL. */
const struct listed_socket *listing_find(const struct listing *listing, const struct tuple *tuple);
void listing_free(struct listing *listing);

/* The connection as its other end sees it. */
static inline struct tuple tuple_reversed(const struct tuple *tuple)
{
	return (struct tuple){ tuple->peer, tuple->local, tuple->peer_port, tuple->local_port, tuple->scope };
}
