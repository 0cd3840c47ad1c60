/* This process's side of its family's counters (rstream/base/totals.h). Counting needs no lock, and keeps errno. */
#pragma once

#include "rstream/base/anchor.h"
#include "rstream/base/totals.h"

/* Where a socket is counted. */
struct totals_place {
	_Atomic uint8_t slot; /* 0 until its port is known */
};

/* With table_lock: makes the table unless there is one. It is due at the first TCP socket, and before a fork. */
void totals_open(void);
/* The socket has called this port. */
void totals_place_call(struct totals_place *place, uint16_t port);
/* Returns the socket's slot, which it first asks the kernel for if need be. */
unsigned totals_find(struct totals_place *place, const struct anchor *anchor);

void totals_count_bytes(unsigned slot, enum path path, uint64_t bytes);
void totals_count_upgrade(unsigned slot, enum path path);
void totals_count_handback(unsigned slot, enum reason reason);
void totals_count_wrong_proof(void);
