/*
 * One end of a TCP connection: cold, seeking its peer, or engaged in an epoch on a link. This is its state, and what
 * changes that without running its session; step.h and release.h do that.
 *
 * Functions here are called inside the guard and with the stream's lock, except where a comment says otherwise.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/base/loop.h"
#include "rstream/base/status.h"
#include "rstream/holders/share.h"
#include "rstream/policy/comparison.h"
#include "rstream/policy/governor.h"
#include "rstream/protocol/iomap.h"
#include "rstream/session/io.h"
#include "rstream/stream/audit.h"
#include "rstream/stream/cork.h"
#include "rstream/stream/lease.h"
#include "rstream/stream/overflow.h"
#include "rstream/stream/totals_table.h"
#include "rstream/stream/unread.h"
#include "rstream/stream/upgrade_state.h"

enum phase { PHASE_COLD, PHASE_SEEKING, PHASE_ENGAGED };

/*
 * `kernel_calls` counts the threads whose calls are in the kernel on the anchor, for each direction. Its flags send
 * calls the slow way, and its generation makes the count of a call that outlived the socket harmless.
 */
#define CALLS_ONE(direction) (UINT64_C(1) << 18 * (direction))
#define CALLS_IN_KERNEL(kernel_calls, direction) ((kernel_calls) >> 18 * (direction)&0x3ffff)
#define CALLS_ENGAGED (UINT64_C(1) << 36)
#define CALLS_UNCLAIMED (UINT64_C(1) << 37) /* this process has not used it since a fork */
#define CALLS_AWAITED (UINT64_C(1) << 38) /* calls wait for the upgrade */
#define CALLS_SLOW (CALLS_ENGAGED | CALLS_UNCLAIMED | CALLS_AWAITED)
#define CALLS_GENERATION (UINT64_C(1) << 39)

/* What an epoch has outside its state machine. */
struct attachment {
	struct peer *peer; /* NULL once nothing more is needed from the peer */
	uint64_t handle, peer_handle;
	struct pooled_header *header; /* these two only on a pooled link */
	const _Atomic uint64_t *their_flags;
	unsigned transport; /* in the settings */
	uint64_t fingerprint; /* of the state that waiters were last told about */
	unsigned endings; /* POLLRDHUP and the like, of the anchor, that they were told about */
	uint64_t crowded_at; /* the anchor's offset when its queue was first too long for a start */
	uint64_t reported; /* bytes */
	bool announced; /* it counts as an upgrade */
	bool write_waits; /* for the freeze */
	bool forced_before_exec; /* so a failed exec must not take that back */
};

/* When things happened in an epoch, and when they are due. */
struct stream_timers {
	uint64_t began, quiet_since, forced_since, suspect_since, active_at;
	uint64_t starved_since, starved_acked, link_down_since;
	uint64_t traffic; /* written + consumed at active_at */
	uint64_t calm_until; /* nothing is to be done before, but to notice traffic */
	uint64_t churn_at;
	uint64_t delivery_at, delivery_acked; /* the watch for TCP_USER_TIMEOUT */
	bool dormant, undelivered;
};

/* Where it has been, and why it is not on a link. */
struct policy {
	enum reason reason; /* what status shows */
	enum reason pin; /* why it stays on the kernel for good */
	enum path best_path;
	_Atomic bool counted; /* in the report */
};

/* What the program has asked for with SOL_FABSOCK. */
struct link_options {
	bool eager;
	uint32_t largest_window; /* 0 for the default */
	struct queue_limits limits;
};

/* When it may try to leave the kernel, and by which transports. */
struct retry {
	enum reason transport_reason; /* why the last transport was ruled out */
	unsigned failures, failed_transports;
	uint64_t at, wait_until;
};

/* The program's threads that are in a call on it. */
struct waiting {
	unsigned holds; /* all of them */
	unsigned sleepers; /* those asleep on a futex */
	unsigned watchers; /* those asleep on the fabric's descriptor */
	unsigned blocked; /* those that wait in a read or a write */
	bool due; /* the link has had news for one of them, which has not run since */
	uint32_t edges, room_edges; /* for edge triggers: counts of events, and of times that a writer found no room */
	bool closing_later; /* when the last hold ends */
	bool closed_in_call; /* while a thread was in the kernel on the anchor */
};

/* For TCP_INFO. */
struct byte_counts {
	uint64_t link[2]; /* what past epochs carried and the anchor never saw */
	uint64_t shown[2]; /* they must never fall */
};

/* What the governor has been told. */
struct metering {
	uint64_t watched_since, counted_heat; /* of the search */
	uint64_t first_bytes, first_at; /* when a NIC was first considered in this search */
	struct pace pace;
	struct comparison comparison;
	uint64_t judged_heat, judged_bytes; /* of the anchor, at the last verdict */
	uint64_t link_calls, link_bytes; /* at the last review */
	struct write_cost cost; /* since then */
	bool governed; /* this end decides how long its epoch lasts */
	bool charged; /* it may end the epoch for its own cost */
};

/* Members that are named one by one, and reset together as one struct. */
#define PART(name, ...)                                                                                                \
	union {                                                                                                        \
		struct {                                                                                               \
			__VA_ARGS__                                                                                    \
		};                                                                                                     \
		struct stream_##name {                                                                                 \
			__VA_ARGS__                                                                                    \
		} name; /* NOLINT(bugprone-macro-parentheses): it is declared here */                                  \
	}

/* In the order of their lifetimes. */
// clang-format off
struct stream {
	/* The entry of the pool. Threads with a stale pointer may come by, also after the socket has gone. */
	struct lock lock;
	_Atomic uint8_t route[2];
	_Atomic uint32_t sequence; /* moves with every event that the link's own words do not show; a futex */
	_Atomic uint64_t kernel_calls, heat, busy_at; /* what a call on the anchor touches, with no lock */
	struct job job;
	struct timer timer;
	struct source source;
	struct link_owner link_owner;

	/* The socket, also in a fork child. */
	PART(inherited,
		struct anchor anchor;
		struct policy policy;
		struct link_options options;
		bool exclusive; /* it has been watched with EPOLLEXCLUSIVE */
		struct fork_share share;
		struct byte_counts bytes;
		struct totals_place totals;
		struct audit audit;
		struct syn_capture capture;
	);

	/* The socket in this process. */
	PART(own,
		enum phase phase;
		bool closed; /* the program has no descriptor left */
		bool serviced; /* the service thread may hold pointers to it */
		bool deferred; /* that thread has yet to serve it or to watch its anchor; it comes by in milliseconds */
		bool queued; /* for that */
		struct stream *next, **back, *next_queued; /* in that thread's lists */
		struct waiting waiting;
		struct retry retry;
		struct lease lease;
		struct unread_watch unread;
		struct search search;
		struct fallback fallback;
		struct pooled_upgrade pooled;
		struct overflow overflow;
		struct metering metering;
		/* With the session's first members, what a call on a link touches. */
		struct status_row *row;
		uint64_t used_at[2]; /* recent_time at the link's last call; 1 more to have the next one noticed */
		uint64_t link_calls;
		unsigned reads_in_a_row; /* with no write between */
		bool close_behind; /* the last look at the writer's offset found little that was new */
	);

	/* One epoch. */
	PART(engagement,
		struct session session; /* its link is NULL unless the stream is engaged */
		struct attachment attachment;
		struct stream_timers timers;
		struct cork cork;
	);
};
// clang-format on

/* What rstream/upgrade/ does for a stream. */
struct stream_upgrader {
	/* No lock, no guard: its heat has reached `busy_at` or `look_at`. It keeps errno. */
	void (*warmed)(struct stream *stream, uint64_t kernel_calls);
	/* With its lock. The service thread's call, in any phase, returns when to call again. */
	uint64_t (*serve)(struct stream *stream, uint64_t now);
	void (*closed)(struct stream *stream);
};

/* What the socket layer does for its streams. */
struct stream_owner {
	/* With the stream's lock. */
	enum reason (*engage)(struct stream *stream); /* returns why it cannot serve one on a link */
	bool (*waits_on_anchor)(struct stream *stream);
	bool (*is_contested)(struct stream *stream); /* somebody waits for it past our sight */
	void (*disengage)(struct stream *stream);
	void (*notify)(struct stream *stream);
	void (*invited)(struct stream *stream, const struct iomap_invitation *invitation);
	/* With no lock. */
	void (*free)(struct stream *stream);
	void (*service_wanted)(void);
	void (*service_ended)(void);
};

extern struct stream_owner stream_owner;
extern struct stream_upgrader stream_upgrader;

void stream_init(struct stream *stream, int fd, bool connector);
/* Makes the counts of calls that are still in the kernel harmless. */
void stream_renew_generation(struct stream *stream, uint64_t flags);
/* Unlocks, and frees the stream if that was the last that held a closed one. */
void stream_unlock(struct stream *stream);
/* Tell everything that waits on the stream to look again; the second also makes an edge. */
void stream_wake(struct stream *stream);
void stream_notify(struct stream *stream);
void stream_explain(struct stream *stream, enum reason reason);
/* Leaves the stream cold, to try again after a back-off. */
void stream_rest(struct stream *stream, enum reason reason);
/* Has the service thread look at it. */
void stream_post(struct stream *stream);
/* The same where a few milliseconds do not matter. */
void stream_post_lazily(struct stream *stream);
/* Gives up its place among the peer's streams, if it has one. */
void stream_leave_peer(struct stream *stream);
/* Moves the link's bytes so far into the totals and the report. */
void stream_report(struct stream *stream);
void stream_wake_futex(_Atomic uint32_t *futex);
/* Rings the peer's doorbells that the link has found armed. */
void stream_ring_peer(struct stream *stream);
/* Gives it a row in the status table, and says whether it may leave the kernel now. If not, it has been told why. */
bool stream_may_upgrade(struct stream *stream);

/* No lock needed: counts bytes that took the anchor. True when the upgrader should hear of it. */
bool stream_warm(struct stream *stream, long bytes);

/* For a socket that is new here, and must stay on the kernel. */
void stream_pin_new(struct stream *stream, enum reason reason);
/* The program wants it on a link as soon as can be. */
void stream_hurry(struct stream *stream);
/* The anchor's poll events, without the error of a SYN capture. */
unsigned stream_poll_anchor(struct stream *stream);
/* Empties the anchor's error queue, if that is a SYN capture's. */
void stream_drain_errors(struct stream *stream);
/* Makes this process a user of a socket that it has not used since a fork. May wait 5 s; see claim.h for less. */
void stream_claim(struct stream *stream);
/* Reads again what the kernel knows and a link must honour: O_NONBLOCK and the timeouts. */
void stream_read_options(struct stream *stream);
/* Names another descriptor of the same anchor. */
void stream_move(struct stream *stream, int fd);
/* In a fork child, with no lock: cold again, and nothing of the parent's touched. */
void stream_forget(struct stream *stream, int fd);

static inline bool stream_is_engaged(const struct stream *stream)
{
	return stream->phase == PHASE_ENGAGED;
}

static inline enum reason stream_pin_of(const struct stream *stream)
{
	return stream->policy.pin;
}

static inline enum reason stream_reason(const struct stream *stream)
{
	return stream->policy.reason;
}

/* Of its epoch. */
static inline enum path stream_path(const struct stream *stream)
{
	return settings.transports[stream->attachment.transport].path;
}

/* No lock needed. */
static inline unsigned stream_totals_slot(struct stream *stream)
{
	return totals_find(&stream->totals, &stream->anchor);
}

static inline bool stream_is_shut(const struct stream *stream, enum direction direction)
{
	return epoch_is_shut(&stream->session.epoch, direction);
}

static inline bool stream_is_asked_for(const struct stream *stream)
{
	return user_has_asked(&settings, stream->options.eager);
}

/* No lock: whether it is still the socket that this value of `kernel_calls` was taken from. */
static inline bool stream_is_same_socket(const struct stream *stream, uint64_t kernel_calls)
{
	return (load_relaxed(&stream->kernel_calls) ^ kernel_calls) < CALLS_GENERATION;
}

static inline bool stream_is_steady(const struct stream *stream, enum direction direction)
{
	return load_relaxed(&stream->route[direction]) == ROUTE_LINK;
}

/* No lock, no guard: counts a call into the kernel. False when it must go the slow way, unless `anyway`. */
static inline bool stream_enter_kernel(struct stream *stream, enum direction direction, bool anyway, uint64_t *ticket)
{
	uint64_t kernel_calls = load_relaxed(&stream->kernel_calls);

	do {
		if (kernel_calls & CALLS_SLOW && !anyway)
			return false;
		/* Calls that were jumped out of stay counted, and must not overflow. */
		*ticket = CALLS_IN_KERNEL(kernel_calls, direction) < 0x20000 ? kernel_calls
									     : kernel_calls - CALLS_GENERATION;
	} while (*ticket == kernel_calls && !atomic_compare_exchange_weak(&stream->kernel_calls, &kernel_calls,
									  kernel_calls + CALLS_ONE(direction)));
	return true;
}
