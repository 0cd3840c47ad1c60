/*
 * The tally that `fabsock run --report` shares with every process of its command. A process maps it at start, so it
 * keeps no descriptor, and its figures outlast a chroot, a change of user and SIGKILL.
 *
 * The tally is a System V segment, which needs neither /proc nor a common network namespace. A program started as
 * another user may not attach that. It sends the token to an abstract datagram socket and gets a second tally, in a
 * sealed memfd.
 */
#pragma once

#include <stdalign.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "rstream/base/common.h"
#include "rstream/base/reason.h"

enum { REPORT_VERSION = 1, REPORT_SHARDS = 64, REPORT_REASONS = 128, REPORT_PATHS = 8 };

struct report_address {
	uint64_t segment, socket;
	uint64_t token; /* 0 when no report is wanted */
};

struct report_tally {
	uint64_t version, token;
	_Atomic int64_t processes;
	_Atomic int64_t streams[REPORT_PATHS];
	_Atomic int64_t reasons[REPORT_REASONS]; /* of the streams under PATH_KERNEL */
	struct {
		alignas(64) _Atomic uint64_t bytes[REPORT_PATHS];
	} shards[REPORT_SHARDS]; /* by CPU, so that counting does not slow what it counts */
};

/* Starts counting into the tally, if it can be reached. */
void report_join(const struct report_address *address);
socklen_t report_socket_name(const struct report_address *address, struct sockaddr_un *name);
