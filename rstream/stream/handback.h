/*
 * The logic of upgrade and hand-back for one end of one epoch: what it has said, what it has heard, and from those,
 * where its next byte comes from. It does no I/O.
 *
 * The writer's bytes lie in this order: the anchor up to `start`; the link; the anchor again, beginning with the replay
 * of link offsets [from, to). The reader always prefers the link, and discards from the replay what it has had already.
 */
#pragma once

#include "rstream/link/link.h"

/* Flags are only ever added to a notice, and the field that a flag names never changes after it. */
enum {
	NOTICE_READY = 1 << 0, /* reader: none of my threads sleeps on the anchor alone */
	NOTICE_STARTED = 1 << 1, /* writer: the link takes over at `start` */
	NOTICE_HOLDING = 1 << 2, /* writer: my anchor is too full for a replay, so I wait for ARRIVED */
	NOTICE_ARRIVED = 1 << 3, /* reader: I have read the anchor up to your start */
	NOTICE_STOP = 1 << 4, /* reader: hand back; I have had at least `consumed` */
	NOTICE_REPLAYING = 1 << 5, /* writer: I write no more to the link, and replay [from, to) */
	NOTICE_REPLAYED = 1 << 6, /* writer: the replay is in the anchor */
	NOTICE_GONE = 1 << 7, /* writer: my anchor takes no replay */
	NOTICE_ALL = (1 << 8) - 1,
};

struct notice {
	uint32_t flags;
	uint32_t reason; /* why this end began to hand back */
	uint64_t start, consumed, from, to;
	uint64_t written; /* so far, to show a stalled fabric; this one grows */
};

struct handback {
	struct notice mine, theirs;
	uint64_t anchor_read; /* bytes taken from the anchor in the connection's life; valid once we are READY */
	uint64_t from, to; /* the incoming replay; valid when `bounded` */
	bool bounded;
	bool salvaging; /* no replay will come, and the link has all that the writer wrote */
	bool lost; /* bytes may be missing or doubled: the stream must end in a reset */
};

enum read_source { READ_ANCHOR, READ_LINK, READ_DISCARD, READ_NOTHING };

struct read_plan {
	enum read_source source;
	uint64_t limit;
};

/* Takes in the peer's notice. False, with nothing changed, when it contradicts what is known. */
bool handback_hear(struct handback *state, const struct notice *notice, const struct link *link);
/* Takes in the bounds of the incoming replay, from a notice or from frozen shared memory. False as above. */
bool handback_bound(struct handback *state, uint64_t from, uint64_t to, const struct link *link);
/* The peer will say no more. `salvaged` when the link is known to hold all of the residue, and the anchor none. */
void handback_orphan(struct handback *state, bool salvaged);

struct read_plan handback_plan(const struct handback *state, const struct link *link);
/* Bytes that the application has had and that the anchor has yet to repeat. */
uint64_t handback_overlap(const struct handback *state, const struct link *link);
/* The link's fate is known, so an end of stream or an error on the anchor is the stream's own. */
bool handback_fate_known(const struct handback *state);
/* The anchor alone gives the rest of the stream, exactly: the reader could do without the library from here on. */
bool handback_anchor_suffices(const struct handback *state, const struct link *link);

bool handback_may_start(const struct handback *state);
bool handback_may_publish(const struct handback *state);
bool handback_owes_arrival(const struct handback *state);
/* Where our replay begins on a link that cannot be frozen. */
uint64_t handback_replay_from(const struct handback *state, const struct link *link);
