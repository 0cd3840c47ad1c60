/* The collecting side of `fabsock run --report`; rstream/base/report.h has the scheme. */
#pragma once

#include "rstream/base/report.h"

struct collector {
	struct report_address address;
	struct report_tally *attached, *mapped; /* the segment, which may be NULL, and the memfd */
	int memfd, socket;
};

/* Makes the tallies and names them in FABSOCK_REPORT, or exits. */
void collector_open(struct collector *self);
/* Answers one request, when the socket is readable. */
void collector_serve(const struct collector *self);
void collector_print(const struct collector *self);
