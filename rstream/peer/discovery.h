/* A busy connection's search for the process at its other end. Service thread only. */
#pragma once

#include "rstream/peer/local.h"
#include "rstream/peer/meet/meeting.h"
#include "rstream/peer/peer.h"
#include "rstream/peer/remote/vetting.h"

enum { DISCOVERY_ASKS = 5 };

/* The process on another host that has last spoken for a stream. It is asked again, and for a while no other is sought.
 */
struct acquaintance {
	struct peer *peer;
	uint32_t generation;
	uint64_t until;
	enum reason refusal; /* the last; it stays the reason while the other end rests */
};

struct discovery {
	struct tuple tuple;
	bool connector;
	/* Called from the loop, with no lock held, when a peer outside this namespace has proved itself. */
	void (*found)(struct discovery *search, struct peer *peer);
	/* Called in an attempt that needs them: the marks of the connection's SYN, or NULL. Set after the beginning. */
	const struct syn_marks *(*marks)(struct discovery *search);
	/* Likewise: asks for a write to be read back. Its addresses then appear in `captured`, whose ports were 0. */
	void (*capture_write)(struct discovery *search);
	const struct tuple *captured;

	bool listed; /* between begin and end */
	bool at_home; /* our socket is known to be in this network namespace */
	bool local; /* the peer's socket is too */
	struct tuple sent_as; /* what the peer's socket sees: `tuple`, unless the connection is redirected to it */
	uint32_t peer_uid;
	uint64_t peer_inode;
	struct peer *holder; /* has proved that it holds that socket */
	uint32_t holder_generation;
	bool peer_can_know_syn; /* set after the beginning */
	enum reason blame; /* why nobody has answered so far */
	unsigned attempts;
	uint64_t began;

	LIST_ENTRY(discovery) entry; /* in its bucket */
	struct source source;
	int listener;
	struct remote_search *remote;
	uint64_t opened_at, deferred_at;

	/* Kept from one search to the next. */
	struct meeting meeting;
	struct vetting vetting;
	struct acquaintance acquaintance;
	struct proof_entry shown; /* for a pooled link too, so any thread may use it with the stream's lock */
};

void discovery_begin(struct discovery *search, const struct tuple *tuple, bool connector,
		     void (*found)(struct discovery *, struct peer *));
/*
 * Looks once more, and lists the peers that may hold the other end, ending with NULL. Returns why the search should
 * end, if it should.
 */
enum reason discovery_attempt(struct discovery *search, const struct local_socket *ours, bool may_leave_host,
			      uint64_t now, struct peer *peers[DISCOVERY_ASKS + 1]);
/* Lets go of everything that the search holds, if it has begun. */
void discovery_end(struct discovery *search);

static inline bool discovery_is_redirected(const struct discovery *search)
{
	return !tuple_equals(&search->sent_as, &search->tuple);
}

/* Whether this peer needs a proof, and gives one, for each connection. */
static inline bool discovery_takes_proof(const struct peer *peer)
{
	return peer->kind == PEER_LOCAL;
}

/* Names the connection, whose socket has this inode, in a message for this peer. */
void discovery_describe(const struct discovery *search, const struct peer *peer, uint64_t inode,
			struct message *message);

/*
 * A peer that has proved itself with the key may be on this host. Its seek then serves as the proof for a meeting, and
 * the offer of a fabric waits a moment for that. The peer needs a seek of ours in return, once.
 */
enum deferral { DEFER_NOT, DEFER, DEFER_AND_ASK };
enum deferral discovery_defer(struct discovery *search, struct peer *peer, const struct message *seek);

/* The search that a message is about, if the sender may hold the other end. With `after`, the next such one. */
struct discovery *discovery_find(struct peer *peer, const struct message *message, struct discovery *after);
/* Whether it has proved that it does. In this namespace that is looked for now, if the message says so. */
bool discovery_believes(struct discovery *search, struct peer *peer, const struct message *message);
bool discovery_was_with(const struct discovery *search, const struct peer *peer);
/* The same for the first seek of a channel, which admits the peer. It may take *fd. */
bool discovery_admit(struct discovery *search, struct peer *peer, const struct message *seek, int *fd);
/* Whether a peer on another host has shown that it holds this very connection: see vetting_judge. */
enum reason discovery_vet(struct discovery *search, struct peer *peer, const struct message *message);
/* REASON_NONE if what is sent to this peer goes the way of the connection, whose socket this is. */
enum reason discovery_check_route(const struct discovery *search, struct peer *peer, int fd);
/* This peer holds the other end, but there will be no link for now. Later searches go back to it. */
void discovery_note_refusal(struct discovery *search, struct peer *peer, enum reason why);
/* Gives a reason to the searches that this peer may have been the answer to. */
void discovery_blame(struct peer *peer, enum reason reason);
void discovery_forget(void);
