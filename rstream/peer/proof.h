/*
 * How a process shows a peer in its network namespace that it holds a socket. It registers the socket in an epoll set
 * that the two share, with a token that names their channel. The peer finds the socket's inode and the token in the
 * set's fdinfo, and gets no hold on the socket. docs/formats/control.md has the reasoning.
 *
 * The set is needed only while a stream looks for its link. So an end that is short of descriptors closes its copy,
 * and the end that knocked makes a new set when either wants one.
 */
#pragma once

#include "rstream/base/common.h"

struct peer;

/* A part of each peer, under its lock. */
struct proof {
	int set; /* -1 until it has one, while it is spared, and once its channel has ended */
	uint64_t token; /* of the end that knocked */
	unsigned socket_device;
	unsigned shown; /* our entries */
	uint64_t *seen; /* the inodes of the peer's entries, at the last reading */
	size_t seen_count, seen_size;
	uint64_t rested_at;
	_Atomic uint32_t edition; /* counts the sets that it has closed */
	bool spared, wanted;
	uint64_t used_at, renewed_at;
};

/* A stream's entry in one peer's set, under the stream's lock. Starts zeroed. */
struct proof_entry {
	struct peer *peer;
	uint32_t generation, edition;
	int fd;
};

/* Service thread only. The end that knocked makes the set, and the other takes over *fd. A false token leaves none. */
bool proof_create(struct peer *peer);
void proof_take(struct peer *peer, int *fd, uint64_t token);
/* Closes our copy of a set that has not been used for a while. */
void proof_spare(struct peer *peer, uint64_t now);
/* For the peer's job: makes a new set if one is wanted, or asks for it. */
void proof_renew(struct peer *peer);
/* For MESSAGE_PROOFS. */
void proof_hear(struct peer *peer, int *fd, uint64_t token);
/* With the peer's lock, before its channel is closed. */
void proof_close(struct peer *peer);

/* Any thread. Takes the entry out of any other set. One that the peer has not `asked` for is left out of a full set. */
bool proof_show(struct proof_entry *entry, struct peer *peer, int socket, bool asked);
/* `socket` is the stream's descriptor now. */
void proof_withdraw(struct proof_entry *entry, int socket);
/* Whether the peer has shown the socket of this inode. */
bool proof_check(struct peer *peer, uint64_t inode);
