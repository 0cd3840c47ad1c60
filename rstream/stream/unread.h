/*
 * Bytes that lie unread on a link for half a second go to the kernel. A reader that waits past our sight finds them
 * there, and so does `ss`. The writer watches on shared memory, where nothing wakes the reader's service thread; the
 * reader watches on a fabric, where the writer's credits come late.
 */
#pragma once

#include "rstream/base/common.h"

struct stream;

struct unread_watch {
	_Atomic bool wanted; /* bytes have entered the link since it was last seen empty */
	const _Atomic uint64_t *_Atomic progress; /* a word that moves while the reader reads */
	/* The service thread's. */
	uint64_t progress_seen, stuck_since;
};

/* Set by the layer above: has the service thread call unread_look for every stream, soon. Any thread. */
extern void (*unread_wake)(void);

/* Service thread, with no lock, which it takes only where the reader has paused. Returns whether to look again. */
bool unread_look(struct stream *stream, uint64_t now);
