/* What the library says when asked: the FABSOCK_LOG trace, and the tally behind `fabsock run --report`. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

/* All of these keep errno, allocate nothing, hold no descriptor between calls, and cost one branch when not asked for.
 */

/* One line of the trace. The tuple may be NULL. */
void log_trace(const struct tuple *tuple, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* One line on stderr, whatever the settings: for a bad setting and for FABSOCK_REQUIRE. */
void log_alert(const struct tuple *tuple, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Writes "192.0.2.1:80" or "[2001:db8::1]:80", and returns `text`. */
enum { ENDPOINT_NAME_SIZE = INET6_ADDRSTRLEN + 8 };
const char *endpoint_name(const struct in6_addr *address, uint16_t port, char text[ENDPOINT_NAME_SIZE]);

bool report_wanted(void);
/* Counts one end of a stream: under the last link that it had, or else under PATH_KERNEL and its reason. */
void report_stream(enum path path, enum reason reason);
/* Counts bytes sent and received. Called as they add up, so that a killed process leaves its figures. */
void report_bytes(enum path path, uint64_t bytes);
/* Takes back report_stream(PATH_KERNEL, reason), when the stream's reason changes or it gets a link. */
void report_retract(enum reason reason);
