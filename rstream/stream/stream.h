/*
 * One end of a TCP connection: cold, seeking its peer, or engaged in an epoch on a link.
 *
 * Lock order: service, an epoll set's harvest, a stream, a waiter, a channel or libfabric, an epoll set's descriptor,
 * the descriptor table, kin, status, shared memory, hidden descriptors, pools. Functions here are called inside the
 * guard and with the stream's lock, except where a comment says otherwise.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/base/status.h"
#include "rstream/link/link.h"
#include "rstream/protocol/epoch.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/kin.h"
#include "rstream/stream/loop.h"

enum phase { PHASE_COLD, PHASE_SEEKING, PHASE_ENGAGED };

/*
 * The gate counts the threads whose calls are in the kernel on the anchor, for each direction. Its flags send calls the
 * slow way, and its generation makes the count of a call that outlived the socket harmless.
 */
#define GATE_ONE(direction) (UINT64_C(1) << 18 * (direction))
#define GATE_COUNT(gate, direction) ((gate) >> 18 * (direction)&0x3ffff)
#define GATE_ENGAGED (UINT64_C(1) << 36)
#define GATE_UNCLAIMED (UINT64_C(1) << 37) /* this process has not used it since a fork */
#define GATE_AWAITED (UINT64_C(1) << 38) /* calls wait for the upgrade */
#define GATE_SLOW (GATE_ENGAGED | GATE_UNCLAIMED | GATE_AWAITED)
#define GATE_GENERATION (UINT64_C(1) << 39)

/* What an epoch has outside its state machine. Zeroed as it begins. */
struct attachment {
	struct channel *channel; /* NULL once nothing more is needed from the peer */
	uint64_t handle, peer_handle;
	unsigned transport; /* in the settings */
	uint64_t fingerprint; /* of the state that waiters were last told about */
	uint64_t crowded_at; /* the anchor's offset when its queue was first too long for a start */
	uint64_t reported; /* bytes */
	struct linger linger; /* the program's, while ours resets the anchor at its close */
	int minimum_hops[2]; /* the program's, while the anchor is fenced */
	bool replay_refused; /* the kernel was short of memory, and no event will say when that is over */
};

/* When things happened in an epoch, and when they are due. Zeroed as it begins. */
struct stream_timers {
	uint64_t began, forced_since, suspect_since, active_at;
	uint64_t starved_since, starved_acked;
	uint64_t traffic; /* written + consumed at active_at */
	uint64_t calm_until; /* nothing is to be done before, but to notice traffic */
	uint64_t churn_at;
	uint64_t tick_at, arrived; /* the watch for a stalled fabric */
	unsigned stalled_ticks;
	uint64_t delivery_at, delivery_acked; /* the watch for TCP_USER_TIMEOUT */
	uint64_t probe_at, probe_traffic; /* the keep-alive of the anchor */
	struct keepalive keepalive; /* the program's, while `probing` */
	bool probing, dormant, undelivered;
};

/* The service thread's alone. */
struct search {
	struct tuple tuple;
	struct stream *next; /* in its bucket */
	struct source source;
	struct remote_search *remote;
	uint64_t inode, peer_inode, began, active_at, heat, due, opened_at;
	uint32_t peer_uid;
	int listener;
	unsigned attempts;
	enum reason blame;
	bool listed, local;
};

struct stream {
	struct lock lock;
	_Atomic uint8_t route[2];
	_Atomic uint32_t sequence; /* moves with every event that the link's own words do not show; a futex */
	struct link *link;
	struct status_row *row;
	uint64_t used_at[2]; /* recent_time when the link last carried a call; 1 more to have the next one noticed */
	unsigned reads_in_a_row; /* with no write between */
	bool close_behind; /* the last look at the writer's offset found little that was new */
	_Atomic uint64_t gate;
	_Atomic uint64_t heat, busy_at;
	struct job job;
	struct timer timer;
	struct source source;

	/* Zeroed for each new socket from here on. */
	int fd; /* one of the anchor's descriptors; -1 once closed */
	enum phase phase;
	enum reason reason, pin, transport_reason;
	enum path best_path;
	unsigned holds, sleepers; /* threads that wait on it, and those of them asleep on a futex */
	unsigned watchers; /* those asleep on the fabric's descriptor and the pump's bell */
	unsigned failures, failed_transports;
	uint32_t largest_window; /* 0 for the default */
	struct queue_limits limits;
	uint32_t edges, room_edges; /* for edge triggers: counts of events, and of times that a writer found no room */
	uint64_t retry_at, wait_until, timeout[2], user_timeout;
	uint64_t link_bytes[2]; /* that past epochs carried and the anchor never saw */
	uint64_t shown_bytes[2]; /* in TCP_INFO, where they must never fall */
	bool connector, eager, nonblocking, exclusive;
	bool closed, lingering; /* the program has no descriptor left; `fd` is a hidden one */
	bool forced_before_exec; /* so a failed exec must not take that back */
	_Atomic bool tells_unread; /* TCP_INQ */
	bool closed_in_call; /* while a thread was in the kernel on the anchor */
	bool closing_later; /* when the last hold ends */
	bool enrolled; /* with the service thread, which may hold pointers to it */
	_Atomic bool counted;
	struct kin kin;
	struct stream *next, **back; /* the service thread's list */
	struct search search;
	struct epoch epoch;
	struct attachment attachment;
	struct stream_timers timers;
};

/* What the layer above does for a stream; all but owner_free with its lock. */
enum reason owner_engage(struct stream *stream);
bool owner_waits_on_anchor(struct stream *stream);
bool owner_is_contested(struct stream *stream);
void owner_disengage(struct stream *stream);
void owner_notify(struct stream *stream);
void owner_free(struct stream *stream);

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

/* No lock: starts the search for an upgrade if the stream, of this generation, may have one. */
void stream_become_busy(struct stream *stream, uint64_t gate);
/* No lock needed: counts bytes that took the anchor. True when they make the stream busy. */
bool stream_warm(struct stream *stream, long bytes);

/* Makes this process a user of a socket that it has not used since a fork. May wait for the owner. */
void stream_claim(struct stream *stream);
/* Starts a hand-back of both directions, and ends a search. */
void stream_hand_back(struct stream *stream, enum reason reason, enum urgency urgency);
/*
 * Drops the lock while it waits for the hand-back to settle. False at the deadline. With NEVER it forces the hand-back,
 * which waits for a silent peer only for a time, and may then leave the stream engaged.
 */
bool stream_await_release(struct stream *stream, uint64_t deadline);
/* The first half of stream_pin, so that many streams can wait at once. */
void stream_begin_pin(struct stream *stream, enum reason reason);
/* Puts the stream on the kernel for good, and waits until it is there. */
void stream_pin(struct stream *stream, enum reason reason);
void stream_await_upgrade(struct stream *stream, enum direction direction);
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
/* In a fork child, with no lock: cold again, and nothing of the parent's touched. */
void stream_forget(struct stream *stream, int fd);

static inline bool stream_is_engaged(const struct stream *stream)
{
	return stream->phase == PHASE_ENGAGED;
}

static inline bool stream_is_steady(const struct stream *stream, enum direction direction)
{
	return load_relaxed(&stream->route[direction]) == ROUTE_LINK;
}

/* No lock, no guard: counts a call into the kernel. False when it must go the slow way, unless `anyway`. */
static inline bool stream_enter_kernel(struct stream *stream, enum direction direction, bool anyway, uint64_t *ticket)
{
	uint64_t gate = load_relaxed(&stream->gate);

	do {
		if (gate & GATE_SLOW && !anyway)
			return false;
		/* Calls that were jumped out of stay counted, and must not overflow. */
		*ticket = GATE_COUNT(gate, direction) < 0x20000 ? gate : gate - GATE_GENERATION;
	} while (*ticket == gate && !atomic_compare_exchange_weak(&stream->gate, &gate, gate + GATE_ONE(direction)));
	return true;
}

/* No lock, no guard. `bytes` is the result of a read or write, or -1. It keeps errno. */
void stream_leave_kernel(struct stream *stream, enum direction direction, uint64_t ticket, long bytes);
