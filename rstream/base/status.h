/*
 * What the fabsock command reads of a running process. docs/formats/status.md describes it.
 *
 * The record lies in the library's own data, and is read through /proc/PID/mem. The table is a memfd with mode 0600,
 * read through /proc/PID/fd, which a process has while any of its open streams has been busy, and then until its
 * service thread ends. A stream without a row has not been busy.
 */
#pragma once

#include <stdalign.h>

#include "rstream/base/common.h"
#include "rstream/base/settings.h"
#include "rstream/base/totals.h"

#define STATUS_NAME "fabsock-status"
/* A process under a seccomp filter of its own can keep no descriptor, and maps a memfd of this name instead. */
#define STATUS_SILENT_NAME "fabsock-seccomp"
#define STATUS_MAGIC "fabsock-record\x01\x7f"

enum { STATUS_VERSION = 2, STATUS_ROWS = 1 << 16, STATUS_HEADER_ROWS = 24, STATUS_SHARDS = 16 };
enum { STATUS_PATHS = 6, STATUS_REASONS = 96, STATUS_OBJECT_SIZE = 64 };

/* Since the process began. */
struct status_totals {
	uint64_t bytes[STATUS_PATHS]; /* of the stays on a link that have ended */
	uint64_t upgrades[STATUS_PATHS];
	uint64_t handbacks[STATUS_REASONS - 1];
	uint64_t wrong_proofs; /* in the folder of FABSOCK_MEET */
};

struct status_facts {
	char release[24];
	int32_t pid; /* a child that has yet to run still shows its parent's */
	uint32_t refused; /* the settings were bad, and the text below says how */
	_Atomic uint32_t obstacle; /* enum reason: why a busy stream may lack a row */
	char settings[SETTINGS_GIVEN_SIZE];
	struct status_totals totals;
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the order is a format */
struct status_record {
	alignas(64) char magic[16];
	uint32_t version; /* 0 until the library has started */
	struct status_facts facts;
	struct {
		alignas(64) _Atomic uint64_t bytes;
	} kernel[STATUS_SHARDS]; /* apart, so that threads do not fight over one */
	char inline_object[STATUS_OBJECT_SIZE]; /* with REASON_INLINE: the end of its path, or "" for the program */
	struct totals_locator totals; /* 0.2.0 has none, and so lacks the tag */
};

/* Takes the place of the table's first rows. Its bytes stay as they were when the table was made. */
struct status_header {
	_Atomic uint64_t version;
	_Atomic uint32_t rows_used; /* no row from this one on was ever filled */
	struct status_facts facts;
	char inline_object[STATUS_OBJECT_SIZE];
};

struct status_row {
	_Atomic uint64_t inode; /* of the socket; 0 in a free row */
	_Atomic uint64_t fast_sent, fast_received;
	_Atomic uint32_t reason; /* enum reason */
	_Atomic uint32_t sequence; /* odd while bytes move from the two counts above to those below */
	struct transport transport;

	uint64_t busy_since;
	uint32_t queued, memory; /* on its link, when the process was last asked */
	uint64_t settled; /* how many of the stream's fast bytes are in `carried` */
	uint64_t carried[STATUS_PATHS - 1]; /* by each path after the kernel, for all streams that have had this row */
};

_Static_assert((int)PATH_COUNT <= STATUS_PATHS && (int)REASON_COUNT < STATUS_REASONS, "the totals are too small");
_Static_assert(sizeof(struct status_header) <= STATUS_HEADER_ROWS * sizeof(struct status_row), "the header is too big");
