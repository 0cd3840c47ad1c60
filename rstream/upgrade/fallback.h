/*
 * Brings a stream back to `hardware` after it had to take a later transport. The end that connected tries again when
 * the host's outage allows it (rstream/policy/outages.h), and either end does when its own devices have changed.
 * Service thread only, with the stream's lock. The indexes are those of the settings' transports.
 */
#pragma once

#include "rstream/stream/stream.h"

/* Before an offer: whether that transport is known not to reach the peer's host. */
bool fallback_must_wait(struct stream *stream, unsigned index);
/* At either end, before the transport is prepared. */
void fallback_note_attempt(struct stream *stream, unsigned index);
/* Learns from a transport that has been ruled out. Only while the peer answers, since its death ends a link too. */
void fallback_note_failure(struct stream *stream);
/* In any phase. It may hand the stream back, and drops its lock while libfabric loads. */
void fallback_serve(struct stream *stream, uint64_t now);
