/*
 * One end of one stay on a link, as a state machine: upgrade, hand-back, close, exit and the peer's death. It has no
 * clock, lock or system call. docs/protocol.md has the diagrams.
 *
 * The writer's bytes lie in this order: the anchor up to `start`; the link; the anchor again, beginning with the replay
 * of link offsets [from, to). The reader prefers the link, and discards from the replay what it has had already.
 * On a fabric the anchor itself says where the replay begins: at 0, or where a prefix ahead of it says.
 *
 * The caller gives each event to epoch_step, which answers with the actions that are due. It carries out the lowest of
 * them, and reports the result as the event that the action names. One that cannot be done now is passed over until
 * the next event from outside.
 */
#pragma once

#include "rstream/base/common.h"
#include "rstream/base/reason.h"
#include "rstream/protocol/link_view.h"
#include "rstream/protocol/notice.h"

enum direction { RX, TX };

#define PREFIX_SIZE sizeof(struct prefix)

enum tx_state {
	TX_ON_ANCHOR,
	TX_HOLDING, /* started, but the anchor's queue must drain first */
	TX_ON_LINK,
	TX_FROZEN, /* the residue is fixed; the peer may yet salvage it */
	TX_REPLAYING,
	TX_REPLAYED, /* back on the anchor */
	TX_GONE, /* the anchor takes no replay */
	TX_STATES,
};

enum rx_state {
	RX_ON_ANCHOR, /* nothing is promised */
	RX_READY, /* the writer may start at any moment */
	RX_CATCHING_UP, /* reads the anchor up to the writer's start */
	RX_ON_LINK,
	RX_BOUNDED, /* the writer has left the link, and its replay is known */
	RX_SALVAGING, /* no replay will come: the link, and then the anchor */
	RX_DONE, /* the anchor alone gives the rest */
	RX_STATES,
};

/* The moves that each state may make, as bits. */
extern const uint8_t epoch_tx_moves[TX_STATES], epoch_rx_moves[RX_STATES];

enum contact { CONTACT_OFFERED, CONTACT_GREETED, CONTACT_LOST };

enum fate {
	FATE_WHOLE,
	FATE_BROKEN, /* bytes may be missing: what is certain can be read, and then comes a reset */
	FATE_RESETTING,
	FATE_RESET,
};

/* How much of the library a hand-back must leave behind. */
enum urgency {
	URGENCY_NONE,
	URGENCY_GENTLE, /* the link goes once its residue is read or has reached the anchor */
	URGENCY_QUIET, /* nothing may depend on the peer or the service thread any more */
	URGENCY_FORCED, /* something will use the anchor past our sight */
};

enum closing {
	CLOSING_NOT,
	CLOSING_AT_EXIT, /* the process is about to end, and nobody inherits the socket; threads may still read */
	CLOSING_FOR_HEIRS, /* closed here, but a relative may read on */
	CLOSING_ORDERLY,
	CLOSING_ABRUPTLY, /* TCP would reset */
};

/* How long a forced hand-back can still wait for a silent peer. */
enum patience {
	PATIENCE_LEFT,
	PATIENCE_OVER, /* the caller goes on, while this process keeps watch */
	PATIENCE_UNWATCHED, /* and this process may vanish */
	PATIENCE_ABANDONED, /* the epoch ends now */
};

/* The caller has gone on although the peer has yet to replay. */
enum escape {
	ESCAPE_NONE,
	ESCAPE_EXACT, /* the replay will repeat nothing; on shared offsets a fence hides a death before it */
	ESCAPE_FENCED, /* it might, so the anchor takes no packet until we know */
};

/* What a relative, which shares the socket by fork, must do before it uses the anchor. */
enum ownership {
	OWNERSHIP_NONE,
	OWNERSHIP_SAFE, /* wait; if the owner dies, its peer mends the stream */
	OWNERSHIP_HAZARD, /* wait; if the owner dies, nobody knows what the anchor lacks or repeats */
};

enum epoch_event_kind {
	/* From the link and the peer. */
	EVENT_LOOK, /* nothing but the view */
	EVENT_GREETED,
	EVENT_DECLINED, /* reason */
	EVENT_NOTICE, /* notice */
	EVENT_PEER_GONE, /* reason: it will say no more */
	/* From the anchor. */
	EVENT_ANCHOR_READ, /* count: by the program, or discarded */
	EVENT_READ_UNSEEN, /* count: by a call that passed the library by */
	EVENT_WRITTEN_UNSEEN, /* the same, while the link had taken over */
	EVENT_ANCHOR_ERROR, /* count: an errno that a call of ours consumed */
	EVENT_ANCHOR_TIMED_OUT, /* the kernel gave the connection up; it holds no byte, and has the error itself */
	/* From the program. */
	EVENT_LEAVE, /* reason, urgency */
	EVENT_UNPUBLISHED, /* count: bytes that cannot be put back lie in the ring behind a publish that failed */
	EVENT_RAN_INTO_BREAK, /* a call needs what a broken stream cannot give */
	EVENT_ERROR_TAKEN,
	EVENT_SHUTDOWN, /* count: 1 << direction for each */
	EVENT_CLOSE, /* heirs; flag: SO_LINGER asks for a reset */
	EVENT_EXIT, /* heirs, delivered: by exit or exec, after as long a wait as there can be */
	EVENT_EXEC_FAILED, /* flag: only that exec forced the hand-back */
	/* From the clock. */
	EVENT_IMPATIENT, /* the peer is slow to answer, and the hand-back may have to go on without it */
	EVENT_OVERDUE, /* delivered */
	EVENT_ABANDON, /* reason, delivered */
	/* The results of actions. */
	EVENT_OWNERSHIP_PUBLISHED,
	EVENT_RX_FROZEN, /* count: where the residue begins */
	EVENT_SALVAGE_CLAIMED, /* flag: by us */
	EVENT_READ_COUNTED, /* count */
	EVENT_WRITTEN_COUNTED, /* count; flag: the anchor's queue is too long for a replay to fit behind it */
	EVENT_PREFIX_FOUND, /* notice */
	EVENT_BARE_REPLAY_FOUND, /* flag: it is empty, since the anchor has its clean end */
	EVENT_ANCHOR_FAILED, /* with no replay in it */
	EVENT_ERROR_CLEARED,
	EVENT_TX_FROZEN,
	EVENT_REPLAY_CLAIMED, /* flag: by us */
	EVENT_REPLAYED, /* count */
	EVENT_REPLAY_FAILED,
	EVENT_LANDED,
	EVENT_FENCED, /* flag: it could be done */
	EVENT_KEPT, /* flag: it could be done */
	EVENT_REFILLED,
	EVENT_RESET,
	EVENT_TOLD,
	EVENT_SHUT_DOWN,
	EVENT_CLOSE_PREPARED,
	EVENT_DETACHED,
	EVENT_KINDS,
};

struct epoch_event {
	enum epoch_event_kind kind;
	enum reason reason;
	enum urgency urgency;
	uint64_t count;
	const struct notice *notice;
	bool flag;
	bool heirs; /* another process or program may read the anchor afterwards */
	bool in_call; /* a thread is in the kernel on the anchor, which stays open until that call returns */
	bool delivered; /* the peer's kernel has all our notices, and the peer reads those before it replays */
};

#define EVENT(name, ...) ((struct epoch_event){ .kind = EVENT_##name, __VA_ARGS__ })

enum epoch_action {
	ACTION_PUBLISH_OWNERSHIP, /* publish epoch_ownership: OWNERSHIP_PUBLISHED */
	ACTION_SEAL_RX, /* LOOK */
	ACTION_FREEZE_RX, /* then take in the peer's notice: RX_FROZEN */
	ACTION_CLAIM_SALVAGE, /* SALVAGE_CLAIMED */
	ACTION_COUNT_READ, /* once no thread waits on the anchor alone: READ_COUNTED */
	ACTION_COUNT_WRITTEN, /* between two writes: WRITTEN_COUNTED */
	ACTION_FIND_REPLAY, /* look at the anchor's next bytes: PREFIX_FOUND, BARE_REPLAY_FOUND or ANCHOR_FAILED */
	ACTION_CLEAR_ERROR, /* take the anchor's error, and drop it: ERROR_CLEARED */
	ACTION_FREEZE_TX, /* unless epoch_is_broken, after the notices that have come are heard: TX_FROZEN */
	ACTION_CLAIM_REPLAY, /* REPLAY_CLAIMED, or REPLAY_FAILED if the anchor is no longer there */
	ACTION_REPLAY, /* send the last `prefix_left` bytes of `prefix`, or else [replayed, replay_end): REPLAYED or
			  REPLAY_FAILED */
	ACTION_DISCARD, /* epoch_overlap bytes of the anchor: ANCHOR_READ */
	ACTION_CHECK_LANDING, /* whether the anchor holds epoch_landing bytes: LANDED */
	ACTION_FENCE, /* put it up or take it down, as epoch_wants_fence says: FENCED */
	ACTION_KEEP, /* have another process see to the fence, once this one has gone or the epoch has ended: KEPT */
	ACTION_REFILL, /* move all that can still be read into the anchor's own queue, with its end: REFILLED */
	ACTION_RESET, /* RESET */
	ACTION_PREPARE_CLOSE, /* have the anchor's close reset, or not, as epoch_resets_at_close says: CLOSE_PREPARED */
	ACTION_TELL, /* send `mine`: TOLD */
	ACTION_SHUT_DOWN, /* the directions in epoch_shutdowns: SHUT_DOWN */
	ACTION_DETACH, /* let go of the peer: DETACHED */
	ACTION_END,
	ACTION_KINDS,
};

struct epoch {
	enum tx_state tx;
	enum rx_state rx;
	enum contact contact;
	enum fate fate;
	enum urgency urgency;
	enum closing closing;
	enum patience patience;
	enum escape escape;
	enum reason reason; /* the first for leaving */
	int error; /* an errno that is owed to the program */

	struct notice mine, theirs;
	uint64_t anchor_read; /* bytes taken from the anchor in the connection's life; valid once we are READY */
	struct {
		uint64_t from, to;
		bool known;
		bool prefixed, found; /* `found` in the anchor, ahead of the notice */
		bool bare; /* the anchor has bytes with no prefix, so they begin at 0 unless we have asked for that */
	} incoming; /* the peer's replay */
	uint64_t replayed, replay_end; /* ours */
	struct prefix prefix; /* the caller adds the tag */
	uint8_t prefix_left;
	uint64_t unpublished;
	uint8_t shutdowns_asked;
	bool read_unseen; /* a call has passed the library by, and may have had bytes of a replay whose bounds are
			     unknown */

	/* Both ends see the link's offsets themselves, so either can freeze them, and they outlive a death. */
	bool shared_offsets;
	bool anchor_failed;
	bool link_given_up; /* a durable one is waited for no longer */
	bool stop_delivered; /* as of the last event that said */

	/* What the caller has carried out. */
	struct {
		uint32_t flags;
		uint64_t consumed;
		enum ownership ownership;
		uint8_t shutdowns;
		bool fence, kept, reset_at_close, detached;
	} done;
};

enum read_source { READ_ANCHOR, READ_LINK, READ_DISCARD, READ_NOTHING };

struct read_plan {
	enum read_source source;
	uint64_t limit;
};

enum route {
	ROUTE_KERNEL, /* the program's own call goes to the anchor */
	ROUTE_LINK, /* steady on the link: calls need not consult the epoch while the link takes them */
	ROUTE_CAREFUL, /* between the two */
};

/* The caller has published epoch_ownership of the result. */
struct epoch epoch_new(bool shared_offsets);
/* Returns the actions that are due, as bits. An event that contradicts what is known breaks the stream. */
unsigned epoch_step(struct epoch *epoch, const struct epoch_event *event, const struct link_view *link);

/* Where the program's next call goes, and where its next byte comes from. */
enum route epoch_route(const struct epoch *epoch, const struct link_view *link, enum direction direction);
struct read_plan epoch_plan(const struct epoch *epoch, const struct link_view *link);
/* The link's fate is known, so an end of stream or an error on the anchor is the stream's own. */
bool epoch_knows_end(const struct epoch *epoch);
/* Whoever asked for the hand-back may go on, although the epoch has not ended. */
bool epoch_is_settled(const struct epoch *epoch);

/* Bytes that the link has brought and the anchor has not, less those of a prefix; it may wrap. */
uint64_t epoch_received_apart(const struct epoch *epoch, const struct link_view *link);
/* The same for those that it has sent, once that direction is frozen. */
uint64_t epoch_sent_apart(const struct epoch *epoch);

/* The arguments of actions. */
enum ownership epoch_ownership(const struct epoch *epoch, const struct link_view *link);
uint64_t epoch_overlap(const struct epoch *epoch, const struct link_view *link);
uint64_t epoch_landing(const struct epoch *epoch);
bool epoch_wants_fence(const struct epoch *epoch);
unsigned epoch_shutdowns(const struct epoch *epoch);
bool epoch_resets_at_close(const struct epoch *epoch, const struct link_view *link);

/* Why the epoch ended. */
enum reason epoch_final_reason(const struct epoch *epoch);
/* What a reason that the peer gave means at this end. */
enum reason epoch_peers_reason(unsigned reason);
/* Whether the reason speaks against one transport and not against the next. */
bool epoch_blames_transport(unsigned reason);

static inline bool epoch_is_tx_done(const struct epoch *epoch)
{
	return epoch->tx >= TX_REPLAYED;
}

static inline bool epoch_is_broken(const struct epoch *epoch)
{
	return epoch->fate != FATE_WHOLE;
}

static inline bool epoch_is_shut(const struct epoch *epoch, enum direction direction)
{
	return epoch->shutdowns_asked >> direction & 1;
}
