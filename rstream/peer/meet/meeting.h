/*
 * A connection's meeting with its other end, in another network namespace of this host. The accepting end waits in the
 * folder, and the connecting end calls. Service thread only; nothing here blocks.
 *
 * Every connection has an exchange of its own, even between processes that know each other. A MAC of its secret would
 * be cheaper, but a known peer that got one meant for another could try all 32 bits at leisure.
 */
#pragma once

#include <sys/queue.h>

#include "rstream/peer/meet/folder.h"
#include "rstream/peer/meet/packet.h"
#include "rstream/peer/peer.h"

enum { MEETING_GUESSES = 8 };

enum secret_source { SECRET_NONE, SECRET_FROM_SYN, SECRET_FROM_KEY };

/* Zeroed, it is ready for use. It lasts as long as the connection, through all its searches. */
struct meeting {
	enum secret_source source;
	struct meeting_secret secret;
	unsigned guesses; /* that others have had, or are having */
	enum reason blame; /* what the last visitor, or the channel that it led to, did wrong */
	bool proven;
	struct cpace_point peer_name; /* these two once it is proven */
	uint64_t token;

	/* From meeting_begin to meeting_end. */
	bool connector, listed;
	void (*met)(struct meeting *meeting, struct peer *peer);
	LIST_ENTRY(meeting) entry;
	bool present; /* it waits in the folder, or looks there */
	int slot; /* the acceptor's name, or -1 */
	unsigned next_slot; /* where the connector looks first */
	uint64_t shunned_until[FOLDER_SLOTS]; /* the names at which another connection seems to wait */
	uint64_t proven_at;
	struct timer retry;
};

/* Whether the settings ask for meetings. Any thread. */
bool meeting_is_wanted(void);

/* `met` is called from the loop, with no lock held, when a peer has proved itself. It may end the meeting. */
void meeting_begin(struct meeting *meeting, bool connector, void (*met)(struct meeting *, struct peer *));
void meeting_end(struct meeting *meeting);
/* The secret that the connection's SYN gives, if it is known (not NULL), unless a key has given one. */
void meeting_learn_syn(struct meeting *meeting, const struct syn_marks *marks);
/* A secret from the session of a peer that holds the key, and has named this connection as its own. */
void meeting_learn_session(struct meeting *meeting, const struct remote_session *session, const struct tuple *tuple);
/* Waits in the folder, or calls, once more. Returns REASON_NONE, or why it cannot. */
enum reason meeting_attempt(struct meeting *meeting, uint64_t now);

/* Whether this peer has proved that it holds the other end. */
bool meeting_was_with(const struct meeting *meeting, const struct peer *peer);
/* One that has, or NULL. */
struct peer *meeting_peer(const struct meeting *meeting);
/* The meeting that this peer knows by this token, or NULL. */
struct meeting *meeting_find(const struct peer *peer, uint64_t token, bool connector);

/* In a fork child, which is another process by name too. */
void meeting_forget(void);
