/*
 * Which streams gain from a bundled transport. That is a second kernel connection, so it gains in two ways only: many
 * small messages share a system call, or a short round trip is spun through. Bulk, a long path and sparse traffic are
 * better off on the kernel, and so is traffic that turns out to gain in neither way. Pure logic over counters, with
 * time as an argument.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/policy/cost.h"

/* One stream's traffic in both directions, over some time. */
struct traffic {
	uint64_t calls, bytes;
};

/* Whether links to one peer cost more than the kernel would. Both ends keep one, as each sees only its own threads. */
struct account {
	struct write_cost period; /* that is being counted */
	uint64_t since;
	uint64_t losing_since, losing_writes;
	uint64_t leave_until, banned_until, ban_length;
};

/* The traffic of all the streams to one peer. Zeroed, it knows nothing yet. */
struct governor {
	uint64_t since, calls, link_calls; /* the period that is being counted */
	uint64_t wasted; /* calls that links have carried since that last paid */
	uint64_t bar; /* calls a second that it takes to move, once a lower rate has been tried in vain */
	uint64_t dense_until;
	bool sparse; /* streams that are on a link should leave */
	struct account account;
};

/* Adds calls that were made since the last report, on the kernel or on a link. */
void governor_count(struct governor *governor, uint64_t calls, bool on_link, uint64_t now);
/*
 * For a busy stream on the kernel, with its shortest round trip and how long it has been watched: REASON_NONE to move,
 * REASON_UPGRADING to watch on, or why it stays.
 */
enum reason governor_admit(const struct governor *governor, struct traffic traffic, uint64_t round_trip,
			   uint64_t watched, uint64_t now);
/* For a stream on a link: REASON_NONE, or why it goes back. It takes more to leave than to stay away, so none flaps. */
enum reason governor_review(const struct governor *governor, struct traffic traffic);
/* Adds a stream's cost since its last report. REASON_NONE, or why it goes back. */
enum reason governor_charge(struct governor *governor, struct write_cost cost, uint64_t now);
/* A stream has gone back for that reason, at either end's word. None is admitted for a time, which doubles. */
void governor_ban(struct governor *governor, uint64_t now);
/* The window that fills a path with this round trip, between the two bounds. All three are powers of two. */
uint32_t governor_window(uint64_t round_trip, uint32_t smallest, uint32_t largest);
