/* What the two roles of a search share. The acceptor listens at a side port, and the connector calls. */
#pragma once

#include <sys/queue.h>

#include "rstream/base/clock.h"
#include "rstream/base/loop.h"
#include "rstream/peer/remote/handshake.h"
#include "rstream/peer/remote/keyring.h"
#include "rstream/peer/remote/remote.h"

#define CALL_TIMEOUT (3 * SECOND)

/* A TCP connection whose handshake is not finished. */
struct call {
	TAILQ_ENTRY(call) entry;
	struct calls *list;
	struct source source;
	struct timer timeout;
	int fd;
	bool connected;
	struct tuple channel;
	struct remote_search *search; /* the connector's */
	struct handshake handshake;
	struct key key;
	struct rendezvous_greeting heard;
	size_t heard_length;
};

struct calls {
	TAILQ_HEAD(, call) oldest_first;
	unsigned count, limit;
	void (*ending)(struct call *call); /* if set, hears of each call's end */
};

struct remote_search {
	struct tuple anchor;
	bool connector;
	remote_found *found;
	void *owner;
	enum reason hint; /* the acceptor's: what an unproven message suggests */
	TAILQ_ENTRY(remote_search) entry;
	struct destination *destination; /* the connector's */
	struct station *station; /* the acceptor's */
};

TAILQ_HEAD(searches, remote_search);

/* handshake_read of what the call has heard, with each of our keys. The call keeps the one that fits. */
enum reason search_read_greeting(struct call *call, enum greeting_kind kind);
/* For a failed system call's negative errno. */
enum reason search_reason_of_error(int error);
/* Ends the call and hands its connection to the search's owner, who may stop the search. */
void search_succeed(struct remote_search *search, struct call *call);

void calls_init(struct calls *calls, unsigned limit);
void calls_end(struct calls *calls);
/* Past the list's limit, the oldest call makes room. */
void call_move(struct call *call, struct calls *calls);
/* Takes the descriptor, even when it returns NULL. */
struct call *call_start(struct calls *calls, int fd, uint32_t events, void (*ready)(struct source *, uint32_t));
void call_end(struct call *call);
/* True once `heard` is complete. If it never will be, the call is ended. */
bool call_receive(struct call *call);
/* On failure the call is ended. */
bool call_send(struct call *call, const struct key *keys, unsigned key_count, enum greeting_kind kind);

void calls_forget(void);

/* A start fails only for want of memory. */
bool connector_start(struct remote_search *search);
void connector_stop(struct remote_search *search);
enum reason connector_reason(const struct remote_search *search);
void connector_forget(void);
bool acceptor_start(struct remote_search *search);
void acceptor_stop(struct remote_search *search);
enum reason acceptor_reason(const struct remote_search *search);
void acceptor_forget(void);
