/*
 * Hosts that RDMA does not reach, though both ends have a device. Finding that out takes seconds, so after a failure
 * all streams to that host wait, for twice as long each time. Then one has a trial, and the rest follow if it succeeds.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/tuple.h"

enum { MOST_OUTAGES = 256 };

struct outage {
	struct in6_addr host;
	uint64_t failed_at, until;
	unsigned failures; /* 0 in a free entry */
	bool mended;
};

/* Zeroed, it knows of none. */
struct outages {
	struct outage entries[MOST_OUTAGES];
};

enum outage_verdict {
	OUTAGE_NONE,
	OUTAGE_WAIT,
	OUTAGE_TRIAL, /* the caller's: others wait for its result, or for a few seconds */
};

enum outage_verdict outages_ask(struct outages *outages, const struct in6_addr *host, uint64_t now);
/* These two are for a link that was offered at `began`. One that is older than the last failure tells nothing new. */
void outages_note_failure(struct outages *outages, const struct in6_addr *host, uint64_t began, uint64_t now);
void outages_note_mended(struct outages *outages, const struct in6_addr *host, uint64_t began);
