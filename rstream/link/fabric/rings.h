/* A link's registered memory, and the pool of it that each domain keeps. */
#pragma once

#include <rdma/fi_domain.h>

#include "rstream/base/common.h"
#include "rstream/link/fabric/library.h"

enum { RINGS_WORDS = 64 };

struct rings {
	struct rings *next;
	const struct library *library; /* whose heap holds this */
	uint32_t window;
	uint8_t *rx, *tx;
	uint32_t *sent_words, *received_words; /* RINGS_WORDS of each, behind tx */
	struct fid_mr *remote; /* rx: all that a peer can reach */
	struct fid_mr *local; /* tx and the words, where the provider needs that */
	void *descriptor;
};

struct rings_pool {
	struct fid_domain *domain;
	const struct fi_domain_attr *attributes;
	struct rings *spare;
	unsigned spare_count;
	bool unregistered; /* the provider sees only copies of the bytes */
};

/* Returns 0, -ENOBUFS without memory, or what the registration returned. */
int rings_get(struct rings_pool *pool, const struct library *library, uint32_t window, struct rings **rings);
/* The endpoint that used them must be closed. */
void rings_put(struct rings_pool *pool, struct rings *rings);
void rings_drop_spares(struct rings_pool *pool);
/* The address of rx in the peer's writes. */
uint64_t rings_remote_address(const struct rings_pool *pool, const struct rings *rings);
