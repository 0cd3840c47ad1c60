/*
 * How early the streams of one service on this host leave the kernel, from what its earlier ones did. A service is an
 * address and port that connections are made to. Pure logic, with no clock or lock; lives are counted in calls.
 */
#pragma once

#include "rstream/base/common.h"

enum {
	EAGERNESS_FIRST_COUNT = 8, /* a stream with fewer calls never makes its service busy */
	EAGERNESS_NEVER = UINT16_MAX,
};

/* Zeroed, it knows nothing. */
struct history {
	uint64_t heard_at;
	uint32_t calls; /* of all its streams together */
	uint16_t life_sum; /* a moving sum of the last lives */
	uint16_t lives, searches;
	uint16_t credit; /* rises with streams that took a shortcut, and falls with those that found none */
	uint16_t waste; /* rises with shortcuts that carried next to nothing */
};

/* After how many calls a stream does each of these. */
struct eagerness {
	uint16_t wish; /* asks the known peers for a link */
	uint16_t answer; /* grants such a wish */
	uint16_t search; /* looks for a peer that is not known yet */
};

/* `ports` is any number that both ends of the connection compute alike, so that they search for the same ones. */
struct eagerness eagerness_of(const struct history *history, uint32_t ports, uint64_t now);

void history_add_calls(struct history *history, uint64_t calls, uint64_t now);
void history_add_search(struct history *history);
void history_add_shortcut(struct history *history);
/* A stream has closed. `on_link` of its calls were carried by a link. */
void history_add_life(struct history *history, uint64_t calls, uint64_t on_link, bool took_shortcut);
