/* What the files of this folder share. With the stream's lock, except where a comment says otherwise. */
#pragma once

#include "rstream/stream/pooled.h"
#include "rstream/stream/step.h"
#include "rstream/upgrade/syn_capture.h"

/* offer.c, for the service thread only. With the stream's lock: makes an attempt if one is due, or ends a search.
 * Returns when to call again. */
uint64_t offer_serve(struct stream *stream, uint64_t now);
/* With no lock: acts on a seek, a refusal or an offer. It drops the stream's lock while libfabric loads. */
void offer_hear(struct peer *peer, const struct message *message, int fd);
void offer_decline(struct peer *peer, const struct message *message, enum reason reason);
/* For the first message of a peer that is yet to be admitted. It may take *fd. False when the channel must end. */
bool offer_admit(struct peer *peer, const struct message *message, int *fd);

/* dispatch.c. */
extern const struct peer_handlers dispatch_handlers;

/* pooled_upgrade.c. No lock: after a call in the kernel, once `look_at` is reached. True when it is time for
 * a search. */
bool pooled_upgrade_look(struct stream *stream, uint64_t kernel_calls);
/* No lock; for FABSOCK_TEST_SHORTCUT. Looks at once, and is false when it is time for a search instead. */
bool pooled_upgrade_force(struct stream *stream, uint64_t kernel_calls);
/* At the program's close. */
void pooled_upgrade_close(struct stream *stream);
/* In a fork child. */
void pooled_upgrade_forget(void);

/* engage.c. The stream may be cold after any of these. The service thread, or one that holds it and the peer. */
enum reason stream_engage(struct stream *stream, struct peer *peer, struct link *link, unsigned transport);
/* Service thread only. */
void stream_accepted(struct stream *stream, uint64_t peer_handle);
void stream_declined(struct stream *stream, unsigned reason);
void stream_hear(struct stream *stream, const struct notice *notice);

/* services.c. Returns the history of the stream's service, locked. */
struct history *services_lock(const struct stream *stream);
void services_unlock(void);
void services_forget(void);
void services_note_new_peer(const struct stream *stream);

/* For a stream that leads out of this namespace: when it is busy, when it is young, and at the program's close. */
bool services_postpone(const struct stream *stream);
bool services_hasten(struct stream *stream);
void services_note_remote_life(const struct stream *stream);
