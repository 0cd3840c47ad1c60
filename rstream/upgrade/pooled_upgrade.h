/*
 * The upgrade toward a known peer on this host, made by the program's own threads between two of their calls.
 *
 * The end that connected posts a link request (peer/link_requests.h) and goes on in the kernel. The end that accepted
 * finds it after a call of its own, engages on a pooled link (peer/pooled_links.h), and answers. The first end finds
 * the answer after its next call, and engages too. Until then it is, to the epoch, an end that is slow to say anything.
 *
 * With the stream's lock, except where a comment says otherwise.
 */
#pragma once

#include "rstream/stream/stream.h"

/* No lock, no guard: after a call in the kernel, once `look_at` is reached. True when it is time for a search. */
bool pooled_upgrade_look(struct stream *stream, uint64_t kernel_calls);
/* No lock, no guard; for FABSOCK_TEST_SHORTCUT. Looks at once, and is false when it is time for a search instead. */
bool pooled_upgrade_force(struct stream *stream, uint64_t kernel_calls);
/* At the program's close. */
void pooled_upgrade_close(struct stream *stream);
/* In a fork child. */
void pooled_upgrade_forget(void);
