/*
 * A stream keeps its link only while its anchor answers keep-alive probes. So a firewall rule or a dead interface stops
 * a link's traffic too, and a stateful firewall remembers the connection. Two unanswered probes in a row end the lease,
 * or one if the program has timeouts of its own, and TCP's rules decide from there. With the stream's lock.
 */
#pragma once

#include "rstream/base/anchor.h"

struct stream;

enum lease_step {
	LEASE_RESTING,
	LEASE_PROBING, /* the anchor has our keep-alive options */
	LEASE_AWAITING, /* it has the program's again */
};

struct lease {
	enum lease_step step;
	uint64_t due, probed_at;
	uint64_t traffic; /* at the last probe */
	struct keepalive keepalive; /* the program's */
	/*
	 * The kernel remembers an unanswered probe, and with some options would end the connection for it when the
	 * program's own is due. One more probe just before that is either answered, or would have ended it on TCP too.
	 */
	bool must_clear;
};

/* Service thread, in any phase. Returns when to call again. */
uint64_t lease_serve(struct stream *stream, uint64_t now);
/* Any thread: gives the anchor the program's options back. */
void lease_end_probe(struct stream *stream);
/* The same, and no probe follows. */
void lease_drop(struct stream *stream);
