/* A trunk's cipher and keys (docs/formats/seal.md). Service thread only, except where a comment says otherwise. */
#pragma once

#include "rstream/base/crypto.h"
#include "rstream/base/reason.h"
#include "rstream/protocol/seal.h"

/* What the trunks to one peer have in common. */
struct trunk_keying {
	const struct key *secret; /* of the control channel between hosts; NULL on this host */
	uint8_t peer_kinds; /* enum seal_kind, from its last seek */
	uint32_t proposed, followed; /* the last serial number of each end */
};

struct trunk_keys {
	struct records out, in;
};

/* With no lock held, before either of the next two: loads libsodium, unless this process can do without. */
enum reason trunk_keys_prepare(void);
/*
 * One end proposes a trunk's terms, and the other follows them. *keys is NULL for a plain trunk, and on failure.
 * Following gives REASON_UPGRADING for terms that are not new, since no key may be used twice.
 */
enum reason trunk_keys_propose(struct trunk_keying *keying, struct seal_terms *terms, struct trunk_keys **keys);
enum reason trunk_keys_follow(struct trunk_keying *keying, const struct seal_terms *terms, struct trunk_keys **keys);
/* The bytes a second that one core can seal toward this peer, as measured once; UINT64_MAX for a plain trunk. */
uint64_t trunk_keys_rate(const struct trunk_keying *keying);
/* Takes NULL. A fork child does not have them, and only forgets the pointer. */
void trunk_keys_free(struct trunk_keys *keys);
