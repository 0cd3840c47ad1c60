/*
 * Which streams gain from a bundled transport. That is a second kernel connection, so it gains in two ways only: many
 * small messages share a system call, or a short round trip is spun through. Bulk, a long path and sparse traffic are
 * better off on the kernel, and so is traffic that turns out to gain in neither way. A NIC gains on small messages,
 * so there only bulk is judged, by its rates on the kernel and on the link. Pure logic over counters, with time as an
 * argument.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/policy/cost.h"

/* One stream's traffic in both directions, over some time. */
struct traffic {
	uint64_t calls, bytes;
};

/* So many bytes went through the kernel in so many nanoseconds. */
struct sample {
	uint64_t bytes, time;
};

/* For how long none is admitted. It doubles at a relapse. */
struct ban {
	uint64_t until, length;
};

/* Whether links to one peer cost more than the kernel would. Both ends keep one, as each sees only its own threads. */
struct account {
	struct write_cost period; /* that is being counted */
	uint64_t since;
	uint64_t losing_since, losing_writes;
	uint64_t leave_until;
	struct ban ban;
};

/* One stream's rates on a NIC's path, in bytes a second. */
struct pace {
	uint64_t ceiling; /* that sealing and the window allow a link; 0 on other transports */
	uint64_t kernel; /* before it moved; 0 if that was not measured */
	struct traffic period; /* that is being counted, on the link */
	uint64_t since;
	unsigned slow_periods; /* in a row */
};

/* The traffic of all the streams to one peer. Zeroed, it knows nothing yet. */
struct governor {
	uint64_t since, calls, link_calls; /* the period that is being counted */
	uint64_t wasted; /* calls that links have carried since that last paid */
	uint64_t bar; /* calls a second that it takes to move, once a lower rate has been tried in vain */
	uint64_t kernel_rate; /* the last that was found dense there */
	uint64_t dense_until;
	bool sparse; /* streams that are on a link should leave */
	struct account account;
	struct ban bulk_ban; /* on a NIC */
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

/* The most that a link can carry, given what one core can seal in a second. */
uint64_t governor_ceiling(uint64_t sealing_rate, uint32_t window, uint64_t round_trip);
/* As governor_admit, for a NIC. The pace comes zeroed but for its ceiling. */
enum reason governor_admit_to_nic(const struct governor *governor, struct pace *pace, struct traffic traffic,
				  struct sample watched, uint64_t now);
/* Adds a stream's traffic on a NIC since its last report. REASON_NONE, or why it goes back. */
enum reason governor_review_on_nic(struct governor *governor, struct pace *pace, struct traffic traffic, uint64_t now);
