/*
 * Memory shared with a peer. It is mapped at addresses that stay readable for good, so a waiter may load a word of
 * it without a lock, and finds zeros or another mapping once it is gone. A fork child does not inherit it,
 * no core dump holds it, and it counts against our share of the address space (space.h).
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/limits.h"

/* A hidden memfd, sealed at this size and with mode 0600, or a negative errno. */
int shared_create(const char *name, size_t size);
/* Maps a descriptor from shared_create, ours or the peer's. NULL unless it is sealed at exactly this size. */
void *shared_map(int fd, size_t size);
void shared_unmap(void *memory);
/* The same for memory that is loaded without a lock only in its first 4096 bytes. The addresses of the rest are given
 * back. */
void *shared_map_rings(int fd, size_t size);
void shared_unmap_rings(void *memory, size_t size);
/* Exempts later mappings from mlockall(MCL_FUTURE). */
void shared_stay_unlocked(void);
void shared_forget(void);
