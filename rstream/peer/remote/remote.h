/* The rendezvous with another host. Service thread only. Nothing here blocks. */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/base/tuple.h"

struct remote_search; /* one stream's search for the process at its other end */
struct remote_session; /* the keys of one control channel */

/*
 * Called from the loop, with no lock held, when a search has authenticated a connection. The callee owns the session
 * and the descriptor, which is hidden, non-blocking, has TCP_NODELAY, is not watched by the loop, and has been read
 * exactly to the end of the handshake. It may stop the search.
 */
typedef void remote_found(void *owner, int fd, struct remote_session *session);

/* REASON_NONE when this peer may be tried: there is a key and libsodium, and its network is allowed. */
enum reason remote_allowed(const struct tuple *anchor);

/* Whether the key that it was opened with is still in the key file. */
bool remote_is_current(const struct remote_session *session);

/* The search goes on, with back-off, until it is stopped. `connector` is true at the end that called connect. */
struct remote_search *remote_search_start(const struct tuple *anchor, bool connector, remote_found *found, void *owner,
					  enum reason *why);
/* Why it has found nothing so far: REASON_NO_PEER, REASON_WRONG_KEY, REASON_VERSION... */
enum reason remote_search_reason(const struct remote_search *search);
void remote_search_stop(struct remote_search *search);

/* Whether this end opened the channel, as the client of some stream. */
bool remote_has_called(const struct remote_session *session);
/* Whether both lead to one process. Only the end that called is told so, or each end might close the other's choice. */
bool remote_is_duplicate(const struct remote_session *session, const struct remote_session *older);
void remote_session_free(struct remote_session *session);

/* In a fork child: forgets everything. The caller closes the hidden descriptors. */
void remote_forget(void);
