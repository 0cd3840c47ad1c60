/*
 * The table that `fabsock status` reads through /proc/PID/fd: a memfd of this name with mode 0600, which a process has
 * while any of its open streams has been busy. A stream without a row has not been. Row 0 holds only the version.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/settings.h"

#define STATUS_NAME "fabsock-status"
/* A process under a seccomp filter of its own can keep no descriptor, and maps a memfd of this name instead. */
#define STATUS_SILENT_NAME "fabsock-seccomp"

enum { STATUS_VERSION = 1, STATUS_ROWS = 1 << 16 };

struct status_row {
	_Atomic uint64_t inode; /* of the socket; 0 in a free row; the version in row 0 */
	_Atomic uint64_t fast_sent, fast_received;
	_Atomic uint32_t reason; /* enum reason */
	_Atomic uint32_t rows_used; /* in row 0: no row from this one on was ever filled */
	struct transport transport;
};
