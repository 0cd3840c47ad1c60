/* What a stream keeps for its upgrades, which rstream/upgrade/ makes. */
#pragma once

#include "rstream/peer/discovery.h"
#include "rstream/peer/meet/packet.h"
#include "rstream/policy/lifetimes.h"

/* Who has asked the kernel to save SYNs. An inherited listener does not tell. */
enum syn_saver { SAVER_UNKNOWN, SAVER_LIBRARY, SAVER_PROGRAM };

/* A fork child keeps it. */
struct syn_capture {
	_Atomic uint8_t tries; /* writes that may still be captured */
	_Atomic bool sending; /* so that no other thread's bytes come between the two parts of a write */
	_Atomic bool owns_errors; /* whatever is in the anchor's error queue is ours */
	bool known; /* `marks` */
	bool certain; /* no other segment left during the capture; else a failed proof leads to another */
	uint8_t saver; /* enum syn_saver */
	struct syn_marks marks;
	struct tuple sent_as; /* the connection's name after this host's NAT; its ports are 0 until that is known */
	uint64_t unsettled; /* the offset after a captured write that may not have been acknowledged, or 0 */
};

/* A stream that has found no pooled link in so many calls is left to the search. */
enum { LOOKING_CALLS = 256 };

struct pooled_upgrade {
	_Atomic uint64_t look_at; /* the heat at which a look for a pooled link is due */
	_Atomic uint64_t last_look;
	uint64_t requested; /* with which peers, as bits */
	uint64_t counted; /* the heat that its service's history has */
	uint32_t ended_before; /* how many of its service's streams, when it was young */
	struct thresholds when;
	_Atomic bool identified; /* the anchor's tuple is known, and leads to this host */
	bool searched, taken;
	_Atomic uint8_t forced_looks; /* in tests */
};

/* The service thread's alone. */
struct search {
	struct discovery discovery;
	uint64_t began, active_at, heat, due;
	unsigned retries;
};

/* Likewise. It is about `hardware`. */
struct fallback {
	uint64_t devices; /* their fingerprint at the last attempt, or 0 */
	uint64_t began; /* at the end that connected: an attempt that has not failed yet, or 0 */
	bool waits; /* for the end of an outage */
	bool on_trial; /* other streams wait for the result of its attempt */
};
