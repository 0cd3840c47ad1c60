/*
 * The counters of a family: a process and all that descend from it by fork alone. docs/formats/status.md describes
 * them.
 *
 * The table is anonymous shared memory, so it has no name or descriptor, cannot shrink, and lasts as long as any of the
 * family does. A child may have become another user, so the library only adds to it, and relies on nothing in it.
 */
#pragma once

#include <stdalign.h>

#include "rstream/base/common.h"
#include "rstream/base/reason.h"

#define TOTALS_TAG "fabsock-totals1"

enum { TOTALS_SLOTS = 32, TOTALS_SHARDS = 64, TOTALS_PATHS = 6, TOTALS_REASONS = 96 };
/* Slot 0 has what belongs to no port. The next takes all the ports that found no slot. Neither has a key. */
enum { TOTALS_NO_PORT, TOTALS_OTHER, TOTALS_FIRST_KEYED };
/* A key is the server's port, with one of these. */
enum { TOTALS_SERVED = 1 << 16, TOTALS_CALLED = 1 << 17 };

struct totals_slot {
	alignas(64) _Atomic uint64_t bytes[TOTALS_PATHS]; /* those of the kernel are in the shards */
	_Atomic uint64_t upgrades[TOTALS_PATHS];
	_Atomic uint64_t wrong_proofs;
	_Atomic uint64_t handbacks[TOTALS_REASONS];
};

struct totals_table {
	_Atomic uint32_t keys[TOTALS_SLOTS]; /* 0 while the slot is free; then it never changes */
	struct totals_slot slots[TOTALS_SLOTS];
	_Atomic uint64_t kernel[TOTALS_SHARDS][TOTALS_SLOTS]; /* apart, so that workers do not fight over one */
};

/* In each process's own memory. */
struct totals_locator {
	char tag[sizeof TOTALS_TAG];
	uint64_t family; /* a random number */
	struct totals_table *_Atomic table; /* NULL before the first TCP socket or fork */
};

_Static_assert((int)PATH_COUNT <= TOTALS_PATHS && (int)REASON_COUNT <= TOTALS_REASONS, "a slot is too small");
