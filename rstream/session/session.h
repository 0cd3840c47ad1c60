/*
 * What decides a stream's bytes during one epoch. It gives events to the state machine (protocol/epoch.h), and does to
 * the anchor and the link what that asks for. It never waits, and it reaches the kernel only through anchor_*, so the
 * model checker runs this very code. The owner serializes all calls.
 */
#pragma once

#include "rstream/base/anchor.h"
#include "rstream/link/link.h"
#include "rstream/protocol/epoch.h"

struct session {
	struct link *link; /* NULL once it has ended */
	bool corked; /* TCP_CORK */
	bool replay_refused; /* the kernel was short of memory, and no event will say when that is over */
	bool saw_unseen_call; /* the kernel's counters have shown one */
	struct anchor *anchor;
	struct epoch epoch;
	struct linger linger; /* the program's, while ours resets the anchor at its close */
	int minimum_hops[2]; /* the program's, while the anchor is fenced */
};

/* What a session needs from the process around it. These may record events, but must not step. */
struct session_owner {
	/* Whether a thread's call is in the kernel on the anchor, so that its counters may move. */
	bool (*is_in_kernel)(struct session *session, enum direction direction);
	/* Whether the link may take over at this offset now. `crowded`: the writer would have to hold. */
	bool (*may_start)(struct session *session, enum direction direction, uint64_t offset, bool crowded);
	/* Whether a replay would only do harm just now. */
	bool (*defers_replay)(struct session *session);
	/* Whether the channel has notices that are yet to be read. If so, a step follows them. */
	bool (*has_news)(struct session *session);
	/* Sends epoch.mine over the channel. */
	void (*tell)(struct session *session);
	void (*publish_ownership)(struct session *session, enum ownership ownership);
	/* As ACTION_KEEP and ACTION_DETACH. */
	bool (*keep)(struct session *session);
	void (*detach)(struct session *session);
	void (*link_carried)(struct session *session, enum direction direction, size_t bytes);
	void (*anchor_carried)(struct session *session, enum direction direction, size_t bytes, bool for_program);
};

extern const struct session_owner *session_owner;

/* The actions that a step has yet to try, as bits. */
struct session_step {
	uint32_t due, passed_over;
};

/* `tag` is random. The owner has published the epoch's first ownership, or does so before any step. */
struct session session_new(struct anchor *anchor, struct link *link, uint64_t tag);

/* Only records an event; the next step acts on it. */
void session_record(struct session *session, struct epoch_event event);
/* The same for the beginning of a gentle hand-back. */
void session_record_leave(struct session *session, enum reason reason);
/* Records the error, if any, that a call of ours has taken off the anchor. */
void session_save_error(struct session *session, long result);
/* Records that a keep-alive or TCP_USER_TIMEOUT has fired. */
void session_time_out(struct session *session);
/* The anchor's bytes so far, by the kernel's counters. False when those are of no use now. `queued` may be NULL. */
bool session_count(struct session *session, enum direction direction, uint64_t *count, uint64_t *queued);
/* Takes in what the link shows. */
void session_look(struct session *session);
/* Before the wait for the peer ends: tells it of every byte that the program has had. */
void session_tell_all(struct session *session);
/* Sends our notice as it stands. */
void session_tell(struct session *session);

/* A step looks, and then carries out one action after another. It leaves ACTION_END to the owner. */
struct session_step session_begin_step(struct session *session);
/* Carries out the first action that can be done now, and returns it; or ACTION_KINDS. */
enum epoch_action session_act(struct session *session, struct session_step *step);

static inline enum route session_route(const struct session *session, enum direction direction)
{
	struct link_view view = link_view(session->link);

	return epoch_route(&session->epoch, &view, direction);
}

static inline struct read_plan session_plan(const struct session *session)
{
	struct link_view view = link_view(session->link);

	return epoch_plan(&session->epoch, &view);
}
