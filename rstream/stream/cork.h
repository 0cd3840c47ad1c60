/*
 * TCP_CORK and MSG_MORE. Corked bytes are staged on the link: they are the peer's if this process dies, but its reads
 * do not see them until they are pushed. With the stream's lock.
 */
#pragma once

#include "rstream/link/link.h"

struct stream;

/* What loopback carries in one packet, and so shows whole. A cork holds no full one back. */
enum { CORK_SEGMENT = 65483 };

struct cork {
	bool on; /* TCP_CORK; known while the stream is engaged */
	bool timed; /* the service thread will call cork_attend */
	uint64_t since; /* when bytes were last staged with none ahead of them */
};

/* Whether so many more bytes must be pushed. A writer must not wait for room that only hidden bytes could make. */
static inline bool cork_is_full(const struct link *link, size_t more)
{
	return link->staged + more >= least(CORK_SEGMENT, link->window / 4);
}

/* As the stream is engaged: asks the anchor for TCP_CORK. */
void cork_begin(struct stream *stream);
/* At the end of a write that has staged bytes. `first` when none were staged before it. */
void cork_hold(struct stream *stream, bool first);
/* Shows the peer what is staged, if the stream is on a link. */
void cork_push(struct stream *stream);
/* Service thread: pushes what has waited for 200 ms. Returns when to call again. */
uint64_t cork_attend(struct stream *stream, uint64_t now);
