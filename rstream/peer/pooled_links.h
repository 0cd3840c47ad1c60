/*
 * Links on shared memory that two processes keep mapped, and use for one stream after another. The end that accepts
 * makes them and lends them out; it takes one again only when both ends have let go of it.
 */
#pragma once

#include "rstream/link/shm/shm.h"
#include "rstream/protocol/message.h"

struct peer;

enum { POOLED_HEADER_AT = 1152, POOLED_FIRST_RING_AT = 1280 };

/* In the link's first page: the stream that it is lent for. Each pair has the lender's word first. */
struct pooled_header {
	_Atomic uint32_t is_free; /* the borrower has it mapped, and does not use it */
	/* That end's service thread will look at the stream within milliseconds, with or without a message. */
	_Atomic uint32_t deferred[2];
	_Atomic uint64_t handles[2], inodes[2];
};

struct pooled_link {
	struct shm_link shm;
	struct pooled_header *header;
	void *memory;
	struct peer *peer;
	uint32_t generation; /* the peer's */
	uint32_t number, window;
	uint32_t ports; /* of the request that it is the answer to, or 0 */
	bool borrowed, in_use;
	uint64_t idle_since;
	struct pooled_link *next_idle;
};

struct pooled_table {
	struct pooled_link **by_number;
	size_t size;
	uint32_t end, lowest_free;
};

/* Under the peer's lock. */
struct pooled_links {
	struct pooled_table own, borrowed;
	struct pooled_link *idle; /* of our own, the last used first */
};

/*
 * These need a hold on the peer. A pooled link that they return counts as a link, and transport_close gives it back.
 * The first returns NULL when none is ready, and then sends the peer a new one for a later call.
 */
struct pooled_link *pooled_links_lend(struct peer *peer, uint32_t window);
/* NULL if there is none of that number to be had, or no memory; then *lender is the handle to decline, or 0. */
struct pooled_link *pooled_links_borrow(struct peer *peer, uint32_t number, uint64_t *lender);
/* Makes it the answer to a link request. False when that has gone. */
bool pooled_links_answer(struct pooled_link *pooled, uint32_t ports);

/* Service thread only. False when the message makes no sense. */
bool pooled_links_hear(struct peer *peer, const struct message *message, int fd);
/* Unmaps those that have been idle since before that time, at both ends. */
void pooled_links_trim(struct peer *peer, uint64_t before);
/* With the peer's lock, after its generation has moved on. */
void pooled_links_close(struct peer *peer);
void pooled_links_forget(void);
