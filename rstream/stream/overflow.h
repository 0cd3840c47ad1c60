/*
 * A write that may not wait and finds the window full, though the kernel's send buffer would take it. A program may
 * count on that. The write goes on while the reader keeps making room, and otherwise the stream is handed back for it.
 * Bulk transfers fill any buffer, so their writes are cut short as ever. With the stream's lock.
 */
#pragma once

#include "rstream/base/common.h"

struct stream;

/* A burst is a run of writes that find the window full, with no pause and no answer between them. */
struct overflow {
	uint64_t last_at; /* when a write last found it so */
	uint64_t received; /* the stream's count then */
	uint64_t delivered; /* how much the peer had read as the burst began */
	uint32_t capacity; /* SO_SNDBUF */
	bool chosen; /* by the program, and not by the kernel's tuning */
	bool cut; /* a write of this burst has been cut short, so the program copes with that */
};

struct overflow_write {
	size_t done, left;
	uint64_t *deadline; /* 0 until the write first waits for room */
	bool awaits_room; /* the program has the stream in an epoll set, and so is ready for a short write */
};

/* For a direction that is steady. True when the write should be tried again. May drop the lock, and hand back. */
bool overflow_make_room(struct stream *stream, struct overflow_write write);
