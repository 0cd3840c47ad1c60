/*
 * Copies long pieces into a shared ring. An ordinary store must first take its cache line from the reader's core. Where
 * the two cores share no cache, that is slower than kernel TCP, and stores that go straight to memory are several times
 * as fast. Threads and virtual cores move, so both ways are timed again and again.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum fill_way { FILL_CACHED, FILL_STREAMING, FILL_WAYS };

/* Zeroed at first. */
struct copier {
	uint16_t turn;
	bool streaming;
	uint32_t cost[FILL_WAYS]; /* the least nanoseconds for 64 KiB in this round of trials, with a handicap */
};

struct fill_plan {
	enum fill_way way;
	bool timed;
};

/* The policy, with no clock: a plan for each piece, and the time of those that are timed. */
struct fill_plan copier_plan(struct copier *copier);
void copier_note(struct copier *copier, enum fill_way way, size_t length, uint64_t time);

/* When it returns, the stores are ordered before any later one. False after a fault, as for user_copy. */
bool copier_copy_by(enum fill_way way, uint8_t *to, const uint8_t *from, size_t length);
bool copier_copy(struct copier *copier, uint8_t *to, const uint8_t *from, size_t length);
