/* Measures a stream for the governor (rstream/policy/governor.h), and follows its word. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* As a search begins. */
void governing_watch(struct stream *stream, uint64_t now);
/* At the end that offers: REASON_NONE to offer this transport, REASON_UPGRADING to wait, or why not. */
enum reason governing_admit(struct stream *stream, struct peer *peer, const struct transport *transport,
			    const struct message *seek);
/* Whether that verdict needs the transport prepared, and then comes from the second function. */
bool governing_judges_nic(const struct stream *stream, const struct transport *transport, const struct message *seek);
enum reason governing_admit_to_nic(struct stream *stream, struct peer *peer, uint32_t window);
/* At the end that accepts. */
void governing_follow(struct stream *stream, const struct message *offer);
/* Now and then while a link is in use. A hand-back that it asks for is left to the service thread. */
void governing_review(struct stream *stream);
/* As the epoch ends. */
void governing_conclude(struct stream *stream, enum reason reason);
