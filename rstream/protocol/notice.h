/* What one end has said so far in an epoch. docs/formats/control.md has the wire format. */
#pragma once

#include <stdint.h>

/* Flags are only ever added, and the field that a flag names never changes after it; `consumed` may grow. */
enum {
	NOTICE_READY = 1 << 0, /* reader: none of my threads sleeps on the anchor alone */
	NOTICE_STARTED = 1 << 1, /* writer: the link takes over at `start` */
	NOTICE_HOLDING = 1 << 2, /* writer: my anchor is too full for a replay, so I wait for ARRIVED */
	NOTICE_ARRIVED = 1 << 3, /* reader: I have read the anchor up to your start */
	NOTICE_STOP = 1 << 4, /* reader: hand back; I have had at least `consumed` */
	NOTICE_REPLAYING = 1 << 5, /* writer: I write no more to the link, and replay [from, to) */
	NOTICE_REPLAYED = 1 << 6, /* writer: the replay is in the anchor */
	NOTICE_GONE = 1 << 7, /* writer: my anchor takes no replay */
	NOTICE_PREFIXED = 1 << 8, /* writer: a prefix comes ahead of the replay */
	NOTICE_BARE = 1 << 9, /* reader: send no prefix; I may not be here to take it out */
	NOTICE_ALL = (1 << 10) - 1,
};

struct notice {
	uint32_t flags;
	uint32_t reason; /* why this end began to hand back */
	uint64_t start, consumed, from, to;
	uint64_t tag; /* random, for the prefix */
};

/* What a writer on a fabric puts into the anchor ahead of its replay, so that a hand-back needs no side connection. */
struct prefix {
	uint64_t tag; /* of the writer's notices; no bytes of a program's begin with it */
	uint32_t flags, reason;
	uint64_t consumed, from, to;
};
