/*
 * TCP_CORK and MSG_MORE. Corked bytes are staged on the link: they are the peer's if this process dies, but its reads
 * do not see them until they are pushed. With the stream's lock.
 */
#pragma once

#include "rstream/link/link.h"

struct stream;

struct cork {
	bool timed; /* the service thread will call cork_serve */
	uint64_t since; /* when bytes were last staged with none ahead of them */
};

/* At the end of a write that has staged bytes. `first` when none were staged before it. */
void cork_hold(struct stream *stream, bool first);
/* Shows the peer what is staged, if the stream is on a link. */
void cork_push(struct stream *stream);
/* Service thread: pushes what has waited for 200 ms. Returns when to call again. */
uint64_t cork_serve(struct stream *stream, uint64_t now);
