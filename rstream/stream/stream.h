/*
 * One end of a TCP connection: cold, seeking its peer, or engaged in an epoch on a link.
 *
 * Functions here are called inside the guard and with the stream's lock, except where a comment says otherwise.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/base/loop.h"
#include "rstream/base/status.h"
#include "rstream/peer/discovery.h"
#include "rstream/policy/governor.h"
#include "rstream/session/io.h"
#include "rstream/stream/audit.h"
#include "rstream/stream/cork.h"
#include "rstream/stream/fork_share.h"
#include "rstream/stream/lease.h"
#include "rstream/stream/overflow.h"
#include "rstream/stream/probe.h"
#include "rstream/stream/shortcut.h"
#include "rstream/stream/unread.h"

enum phase { PHASE_COLD, PHASE_SEEKING, PHASE_ENGAGED };

/* So many bytes heat a stream as much as a call. */
enum { BYTES_AS_ONE_CALL = 16 << 10 };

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

/* What an epoch has outside its state machine. Zeroed as it begins. */
struct attachment {
	struct peer *peer; /* NULL once nothing more is needed from the peer */
	uint64_t handle, peer_handle;
	struct spare_label *label; /* these two only on a spare link */
	const _Atomic uint64_t *their_flags;
	unsigned transport; /* in the settings */
	uint64_t fingerprint; /* of the state that waiters were last told about */
	unsigned endings; /* POLLRDHUP and the like, of the anchor, that they were told about */
	uint64_t crowded_at; /* the anchor's offset when its queue was first too long for a start */
	uint64_t reported; /* bytes */
	bool write_waits; /* for the freeze */
};

/* When things happened in an epoch, and when they are due. Zeroed as it begins. */
struct stream_timers {
	uint64_t began, quiet_since, forced_since, suspect_since, active_at;
	uint64_t starved_since, starved_acked, link_down_since;
	uint64_t traffic; /* written + consumed at active_at */
	uint64_t calm_until; /* nothing is to be done before, but to notice traffic */
	uint64_t churn_at;
	uint64_t delivery_at, delivery_acked; /* the watch for TCP_USER_TIMEOUT */
	bool dormant, undelivered;
};

/* Whether, when and how it may leave the kernel, and why it has not. */
struct policy {
	enum reason reason; /* what status shows */
	enum reason pin; /* why it stays on the kernel for good */
	enum reason transport_reason; /* why the last transport was ruled out */
	enum path best_path;
	unsigned failures, failed_transports;
	uint64_t retry_at, wait_until;
	uint32_t largest_window; /* 0 for the default */
	struct queue_limits limits;
	bool eager, exclusive;
	bool forced_before_exec; /* so a failed exec must not take that back */
	_Atomic bool counted; /* in the report */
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
	uint64_t judged_heat, judged_bytes; /* of the anchor, at the last verdict */
	uint64_t link_calls, link_bytes; /* at the last review */
	struct effort effort; /* since then */
	bool governed; /* this end decides how long its epoch lasts */
	bool charged; /* it may end the epoch for its own effort */
};

/* The service thread's alone. */
struct search {
	struct discovery discovery;
	uint64_t began, active_at, heat, due;
	unsigned retries;
};

struct stream {
	/* What a call on a link touches. */
	struct lock lock;
	_Atomic uint8_t route[2];
	_Atomic uint32_t sequence; /* moves with every event that the link's own words do not show; a futex */
	struct status_row *row;
	uint64_t used_at[2]; /* recent_time when the link last carried a call; 1 more to have the next one noticed */
	uint64_t link_calls;
	unsigned reads_in_a_row; /* with no write between */
	bool close_behind; /* the last look at the writer's offset found little that was new */
	struct cork cork;
	struct session session; /* its link is NULL unless the stream is engaged */

	/* What a call on the anchor touches, with no lock. */
	_Atomic uint64_t kernel_calls;
	_Atomic uint64_t heat, busy_at;

	/* How the service thread and the link reach it; these may still fire after it is freed. */
	struct job job;
	struct timer timer;
	struct source source;
	struct link_owner link_owner;

	/* Zeroed for each new socket from here on. */
	struct anchor anchor;
	enum phase phase;
	bool closed; /* the program has no descriptor left */
	bool enrolled; /* with the service thread, which may hold pointers to it */
	struct stream *next, **back; /* in that thread's list */
	/* That thread has yet to attend to it, or to watch its anchor; it comes by within milliseconds. */
	bool unwatched;
	bool queued; /* for that */
	struct stream *next_queued;
	struct waiting waiting;
	struct policy policy;
	struct fork_share share;
	struct byte_counts bytes;
	struct audit audit;
	struct lease lease;
	struct unread_watch unread;
	struct probe probe;
	struct metering metering;
	struct search search;
	struct shortcut shortcut;
	struct overflow overflow;

	/* Valid while it is engaged. */
	struct attachment attachment;
	struct stream_timers timers;
};

/* What the layer above does for its streams. */
struct stream_owner {
	/* With the stream's lock. */
	enum reason (*engage)(struct stream *stream); /* returns why it cannot serve one on a link */
	bool (*waits_on_anchor)(struct stream *stream);
	bool (*is_contested)(struct stream *stream); /* somebody waits for it past our sight */
	void (*disengage)(struct stream *stream);
	void (*notify)(struct stream *stream);
	/* With no lock. */
	void (*free)(struct stream *stream);
	void (*service_wanted)(void);
	void (*service_ended)(void);
};

extern struct stream_owner stream_owner;

void stream_init(struct stream *stream, int fd, bool connector);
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
/* Moves the link's bytes so far into the report. */
void stream_report(struct stream *stream);
void stream_wake_futex(_Atomic uint32_t *futex);
/* Rings the peer's doorbells that the link has found armed. */
void stream_ring_peer(struct stream *stream);
/* Gives it a row in the status table, and says whether it may leave the kernel now. If not, it has been told why. */
bool stream_may_upgrade(struct stream *stream);

/* No lock: starts the search for an upgrade if the stream, of this generation, may have one. */
void stream_become_busy(struct stream *stream, uint64_t kernel_calls);
/* No lock needed: counts bytes that took the anchor. True when they make the stream busy. */
bool stream_warm(struct stream *stream, long bytes);

/* Makes this process a user of a socket that it has not used since a fork. May wait 5 s; see claim.h for less. */
void stream_claim(struct stream *stream);
/* Starts a hand-back of both directions, and ends a search. */
void stream_hand_back(struct stream *stream, enum reason reason, enum urgency urgency);
/*
 * Drops the lock while it waits for the hand-back to settle. False at the deadline. With NEVER it forces the hand-back,
 * which waits for a silent peer only for a time, and may then leave the stream engaged.
 */
bool stream_await_release(struct stream *stream, uint64_t deadline);
/* The same, but only until its own bytes are in the anchor. */
void stream_await_own_part(struct stream *stream, uint64_t deadline);
/* The first half of stream_pin, so that many streams can wait at once. */
void stream_begin_pin(struct stream *stream, enum reason reason);
/* Puts the stream on the kernel for good, and waits until it is there. */
void stream_pin(struct stream *stream, enum reason reason);
void stream_await_upgrade(struct stream *stream, enum direction direction);
/* A write waits while session_is_about_to_freeze. Returns whether there was such a moment, and it has passed. */
bool stream_await_freeze(struct stream *stream);
/* Reads again what the kernel knows and a link must honour: O_NONBLOCK and the timeouts. */
void stream_read_options(struct stream *stream);
/* shutdown() for an engaged stream. */
int stream_shutdown(struct stream *stream, int how);
/* Names another descriptor of the same anchor. */
void stream_move(struct stream *stream, int fd);
/* Before the program's last descriptor is closed. */
void stream_close(struct stream *stream);
/* Ends a hold. */
void stream_let_go(struct stream *stream);
/* The same with no lock, for a thread that is cancelled in its sleep. */
void stream_cancel_hold(void *pointer);
/* In a fork child, with no lock: cold again, and nothing of the parent's touched. */
void stream_forget(struct stream *stream, int fd);

static inline bool stream_is_engaged(const struct stream *stream)
{
	return stream->phase == PHASE_ENGAGED;
}

static inline bool stream_is_asked_for(const struct stream *stream)
{
	return user_has_asked(&settings, stream->policy.eager);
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

/* No lock, no guard. `bytes` is the result of a read or write, or -1. It keeps errno. */
void stream_leave_kernel(struct stream *stream, enum direction direction, uint64_t ticket, long bytes);
