/*
 * How a process on this host shows that its user owns a socket, to one whose user namespace numbers neither of them.
 * The prover lends its own view of /proc/net/tcp, and puts a witness into it: a listener whose address repeats the
 * channel's name. Nothing that it lends can touch a connection. docs/formats/control.md has the reasoning.
 *
 * Service thread only.
 */
#pragma once

#include "rstream/peer/listing.h"
#include "rstream/protocol/message.h"

struct peer;

/* A part of each peer. Starts zeroed. */
struct testimony {
	struct {
		bool standing;
		int fd;
	} witnesses[LISTING_FAMILIES]; /* ours */
	struct listing views[LISTING_FAMILIES]; /* the peer's */
	uint64_t asked_at;
};

/* Whether the peer has shown, later than `since`, that its user owns the other end. If not, it is asked to. */
bool witness_vouches(struct peer *peer, const struct tuple *tuple, uint64_t since);
/* Acts on a challenge or a proof. */
void witness_hear(struct peer *peer, const struct message *message, int fd);
/* Before the channel is closed, which frees its name for others. */
void witness_dismiss(struct testimony *testimony);
