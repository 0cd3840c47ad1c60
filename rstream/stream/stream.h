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
#include "rstream/link/shm.h"
#include "rstream/stream/handback.h"
#include "rstream/stream/kin.h"
#include "rstream/stream/loop.h"

enum direction { RX, TX };
enum phase { PHASE_COLD, PHASE_SEEKING, PHASE_ENGAGED };

enum route {
	ROUTE_KERNEL, /* the program's own call goes to the anchor */
	ROUTE_SHM, /* steady on a link */
	ROUTE_FABRIC,
	ROUTE_CAREFUL, /* between the two: every call consults the epoch */
};

/* How much of the library a hand-back must leave behind. */
enum urgency {
	URGENCY_NONE,
	URGENCY_GENTLE, /* the link goes once its residue is read or has reached the anchor */
	URGENCY_QUIET, /* nothing may depend on the peer or the service thread any more */
	URGENCY_FORCED, /* the anchor must do alone, and is reset if it cannot */
};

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

struct epoch {
	struct handback state;
	struct channel *channel; /* NULL once nothing more is needed from the peer */
	uint64_t handle, peer_handle;
	uint64_t began, leaving_since, suspect_since, active_at;
	uint64_t replayed; /* the link offset up to which our residue is in the anchor */
	uint64_t unpublished; /* bytes taken from a pipe as the link froze; they follow the residue */
	uint64_t crowded_at; /* the anchor's offset when its queue was first too long for a start */
	uint64_t starved_since, starved_acked;
	uint64_t traffic; /* written + consumed at active_at */
	uint64_t calm_until; /* the patrol has nothing to do before, but to notice traffic */
	uint64_t churn_at;
	uint64_t tick_at, arrived; /* the watch for a stalled fabric */
	unsigned stalled_ticks;
	uint64_t fingerprint; /* of the state that waiters were last told about */
	uint32_t told; /* the flags that the peer has been sent */
	enum urgency urgency;
	enum reason reason;
	unsigned transport; /* in the settings */
	unsigned pending_shutdown; /* 1 << direction */
	bool replay_refused; /* the kernel was short of memory, and no event will say when that is over */
	bool greeted; /* both ends know both handles */
	bool tx_leaving, rx_done, orphaned, aborted, dormant, closing;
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
	struct shm_link shm;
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
	int error; /* consumed by a call of ours, and still owed to the program */
	unsigned holds, sleepers; /* threads that wait on it, and those of them asleep on a futex */
	unsigned watchers; /* those asleep on the fabric's descriptor and the pump's bell */
	unsigned failures, failed_transports;
	uint32_t largest_window; /* 0 for the default */
	struct queue_limits limits;
	uint32_t edges, room_edges; /* for edge triggers: counts of events, and of times that a writer found no room */
	uint64_t retry_at, wait_until, timeout[2], reported;
	bool connector, eager, nonblocking, tx_shut, exclusive;
	bool closed, lingering; /* the program has no descriptor left; `fd` is a hidden one */
	bool closing_later; /* when the last hold ends */
	bool enrolled; /* with the service thread, which may hold pointers to it */
	_Atomic bool counted;
	struct kin kin;
	struct stream *next, **back; /* the service thread's list */
	struct search search;
	struct epoch epoch;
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
/* Drops the lock while it waits for the hand-back to end. False at the deadline. */
bool stream_await_release(struct stream *stream, uint64_t deadline);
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
	enum route route = load_relaxed(&stream->route[direction]);

	return route == ROUTE_SHM || route == ROUTE_FABRIC;
}

static inline bool stream_is_on_shm(const struct stream *stream)
{
	return stream->link == &stream->shm.link;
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
