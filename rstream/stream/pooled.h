/* What differs for a stream that has asked for a pooled link, or is on one (upgrade/pooled_upgrade.c). With its lock.
 */
#pragma once

#include "rstream/stream/stream.h"

/* The connection's two ports, as both ends name it in a request. */
uint32_t pooled_ports(const struct stream *stream);
/* Ends its request to one peer. Returns the link that it was answered with, and a hold on its peer; or NULL. */
struct pooled_link *pooled_take_answer(struct stream *stream, unsigned index, uint64_t *lender);
void pooled_refuse(struct pooled_link *pooled, uint64_t lender, enum reason reason);
/* Takes back all its requests, and declines any answer. */
void pooled_withdraw(struct stream *stream, enum reason reason);
/* Takes its socket out of the set of proofs, unless a search, a request or an answer still needs it there. */
void pooled_withdraw_proof(struct stream *stream);
/* An epoch has ended in a way that says nothing against the next. */
void pooled_renew(struct stream *stream);

/* The rest is for an engaged stream. Learns the handle of a peer that has taken our answer. */
void pooled_find_handle(struct stream *stream);
/* Wakes the peer's readers for our notice. True if that is enough, so that no message is needed. */
bool pooled_tell(struct stream *stream);
/* The service thread watches it from now on. */
void pooled_note_watched(struct stream *stream);
void pooled_leave_link(struct stream *stream);
