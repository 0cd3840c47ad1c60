/* What the two roles of a search share. The acceptor sends hellos and listens; the connector hears one and calls. */
#pragma once

#include <sys/queue.h>

#include "rstream/base/clock.h"
#include "rstream/base/loop.h"
#include "rstream/peer/remote/handshake.h"
#include "rstream/peer/remote/keyring.h"
#include "rstream/peer/remote/remote.h"

/* No stranger's flood keeps the loop for longer than this many datagrams or connections. */
enum { SEARCH_BATCH = 32 };

#define CALL_TIMEOUT (3 * SECOND)

/* A TCP connection whose handshake is not finished. */
struct call {
	TAILQ_ENTRY(call) entry;
	struct calls *list;
	struct source source;
	struct timer timeout;
	int fd;
	struct tuple channel;
	struct handshake handshake; /* the connector's */
	struct key key;
	struct rendezvous_greeting heard;
	size_t heard_length;
};

struct calls {
	TAILQ_HEAD(, call) oldest_first;
	unsigned count, limit;
};

struct remote_search {
	struct tuple anchor;
	bool connector;
	remote_found *found;
	void *owner;
	enum reason reason;
	struct handshake handshake; /* the anchor, and the acceptor's current nonce or the last one that served */
	uint64_t started;
	struct timer retry;
	/* The connector's: */
	int udp;
	struct source hellos;
	struct calls calls;
	/* The acceptor's: */
	struct station *station;
	LIST_ENTRY(remote_search) entry;
};

/* handshake_read with each of our keys. *key is the one that fits, until the next refresh. */
enum reason search_read_greeting(struct handshake *handshake, enum greeting_kind kind,
				 const struct rendezvous_greeting *greeting, size_t length, const struct key **key);
void search_retry_later(struct remote_search *search);
/* Takes a failed system call's negative errno as the search's reason. */
void search_note_error(struct remote_search *search, int error);
/* Takes what an unproven message suggests as the search's reason, and changes nothing else. */
void search_note_hint(struct remote_search *search, enum reason hint);
/* Ends the call and hands its connection to the search's owner, who may stop the search. */
void search_succeed(struct remote_search *search, struct call *call, const struct handshake *handshake);

void calls_init(struct calls *calls, unsigned limit);
void calls_end(struct calls *calls);
/* Takes the descriptor, even when it returns NULL. Past the list's limit, the oldest call makes room. */
struct call *call_start(struct calls *calls, int fd, uint32_t events, void (*ready)(struct source *, uint32_t));
void call_end(struct call *call);
/* True once `heard` is whole. If it never will be, the call is ended. */
bool call_receive(struct call *call);
/* On failure the call is ended. */
bool call_send(struct call *call, const struct handshake *handshake, enum greeting_kind kind);

void calls_forget(void);

void connector_start(struct remote_search *search);
void connector_stop(struct remote_search *search);
void acceptor_start(struct remote_search *search);
void acceptor_stop(struct remote_search *search);
void acceptor_forget(void);
