/* The attributes that the providers offer, and the check of hints against them. */
#pragma once

#include "util/base/address.h"
#include "util/wire/frame.h"

#include <rdma/fabric.h>

enum {
	DATAGRAM_LIMIT = 65000,
	QUEUE_SIZE_DEFAULT = 1024,
	QUEUE_SIZE_LIMIT = 65536,
	CONTEXT_LIMIT = 16,
	BUFFERED_DEFAULT = 16 << 20, /* bytes of unexpected messages */
};

/* Programs written for libfabric 1 still pass these, whose names libfabric 2 warns of. */
enum { LEGACY_MR_BASIC = 1 << 0, LEGACY_MR_SCALABLE = 1 << 1 };
#define LEGACY_REG_MR (1ULL << 59)

#define COMPLETION_LEVELS (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define TRANSMIT_FLAGS (FI_COMPLETION | FI_INJECT | COMPLETION_LEVELS)
#define RECEIVE_FLAGS (FI_COMPLETION | FI_MULTI_RECV)

/* Adds the directions that a set of capabilities implies by naming none. */
uint64_t info_implied_caps(uint64_t caps);
/*
 * Copies the attributes and names of `model`, with new addresses. Unlike fi_dupinfo, it gives structures of the size
 * that the running libfabric has, whichever we were built with.
 */
struct fi_info *info_copy(const struct fi_info *model, const union inet_address *source,
			  const union inet_address *destination);
