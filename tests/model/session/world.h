/*
 * The world that the model checker explores: two processes, and a stream or two between them. Each end of a stream is
 * the shipped session, with models of TCP, the link and the channel. A byte's value is its place in its stream.
 */
#pragma once

#include "rstream/link/shm/shm.h"
#include "rstream/session/io.h"
#include "rstream/session/refill.h"

enum { WINDOW = 2, MOST_BYTES = 4, MOST_ENDS = 4, MOST_NOTICES = 12, MOST_FRAMES = 4 * MOST_BYTES };

#define PREFIX_TAG UINT64_MAX

enum medium {
	MEDIUM_SHM, /* the real link */
	MEDIUM_FABRIC, /* data and credit arrive late, or never */
	MEDIUM_TRUNK, /* two streams, whose frames share one ordered carrier */
	MEDIA,
};

struct scenario {
	enum medium medium;
	uint8_t bytes[MOST_ENDS]; /* for each end to write */
	uint8_t disturbances;
	uint8_t preemptions; /* moves that may come between two actions of one step */
	bool upgraded; /* it begins with both directions on the link */
	bool durable; /* a fabric brings a dead writer's bytes */
	bool crowded; /* a writer that starts with bytes in its anchor holds */
};

/* A kernel socket, with the bytes that come to it. */
struct socket {
	uint8_t bytes[2 * MOST_BYTES + PREFIX_SIZE];
	uint8_t sent, arrived, read;
	uint8_t written; /* the other way */
	uint8_t error; /* pending; the first call takes it */
	bool fin_sent, fin, reset_sent;
	bool jammed, fenced; /* nothing arrives meanwhile */
	bool dead; /* TCP_CLOSE */
	bool disconnected; /* by us, so it never shows a clean end */
	bool shut[2], resets_on_close, released, timed_out;
};

enum program {
	PROGRAM_RUNNING,
	PROGRAM_WAITING, /* for a forced hand-back, after which somebody uses the anchor directly */
	PROGRAM_EXITING, /* its other threads still run */
	PROGRAM_EXECING,
	PROGRAM_LAST_MOMENT, /* the library has done all that it does before an exit or exec */
};

struct wire_notice {
	uint16_t flags;
	uint8_t reason, start, consumed, from, to;
};

struct end {
	struct session session;
	struct shm_link shm;
	uint64_t shared_words[2 + SHM_NOTICE_TO + 1]; /* a copy of what this end's direction has in shared memory */
	struct socket socket;
	uint8_t ring[WINDOW];

	/* The process. */
	struct session_step step;
	uint8_t ownership;
	bool keeping; /* a keeper watches its fence */
	uint8_t start; /* for the keeper */
	bool engaged, stepping, saw_hangup, lost_contact;

	/* What has come to this end over a fabric, and what is on its way over the control channel. */
	uint8_t delivered, credited;
	bool link_down;
	bool left_link; /* so that its death no longer completes a durable link */
	struct wire_notice inbox[MOST_NOTICES];
	uint8_t inbox_length;
	uint8_t promised; /* so many of them are sure to be heard before it freezes */

	/* The program, and whoever shares its socket. */
	uint8_t program, written, read;
	bool closed, shut[2], execs, has_relative;
	bool outsider; /* somebody uses the anchor past the library's sight */
	bool read_all, write_failed, saw_error;

	/* For the verdict. */
	bool may_reset; /* something has happened that justifies a reset */
};

struct frame {
	uint8_t to;
	bool credit;
};

struct world {
	uint8_t disturbances, preemptions; /* left */
	struct process {
		bool stopped, gone, killed;
		struct frame frames[MOST_FRAMES]; /* on their way to it over a trunk */
		uint8_t frame_count;
	} processes[2];
	bool link_cut, channel_lost, channel_silent;
	struct end ends[MOST_ENDS]; /* the two of a stream are neighbours */
};

extern struct world world;
extern struct scenario scenario;

static inline unsigned end_count(void)
{
	return scenario.medium == MEDIUM_TRUNK ? 4 : 2;
}

static inline unsigned number_of(const struct end *end)
{
	return end - world.ends;
}

static inline struct end *peer_of(const struct end *end)
{
	return &world.ends[number_of(end) ^ 1];
}

static inline struct process *process_of(const struct end *end)
{
	return &world.processes[number_of(end) & 1];
}

static inline bool on_shm(void)
{
	return scenario.medium == MEDIUM_SHM;
}

static inline bool is_running(const struct end *end)
{
	return !process_of(end)->stopped && !process_of(end)->gone;
}

/* Its stream's lock is free. */
static inline bool is_idle(const struct end *end)
{
	return is_running(end) && !end->stepping;
}

static inline void justify_reset(struct end *end)
{
	end->may_reset = peer_of(end)->may_reset = true;
}

/* search.c */
void world_save(struct world *copy);
void world_restore(const struct world *copy);
/* Prints the moves that led here, and fails the test. */
_Noreturn void object(const char *complaint);

static inline void require(bool condition, const char *complaint)
{
	if (!condition)
		object(complaint);
}

/* tcp.c: the anchor_* functions, and these. */
long socket_send(struct end *end, const void *bytes, size_t length);
unsigned socket_unread(const struct end *end);
bool socket_is_established(const struct end *end);
bool socket_has_ended(const struct end *end);
void socket_flow(struct end *end);
void socket_time_out(struct end *end);
void socket_release(struct end *end);

/* carrier.c: the link and the control channel. */
void carrier_open(void);
void carrier_save(void);
void carrier_restore(void);
void carrier_tell(struct end *end);
struct notice carrier_next_notice(struct end *end);
void carrier_drop_notices(struct end *end);
bool deliver_data(struct end *end);
bool deliver_credit(struct end *end);
bool deliver_frame(struct end *end);

/* process.c */
struct coverage {
	uint64_t events, actions;
	uint8_t tx_moves[TX_STATES], rx_moves[RX_STATES];
};

extern struct coverage coverage;

void process_engage(struct end *end);
void process_step(struct end *end);
void process_step_with(struct end *end, struct epoch_event event);
bool process_act(struct end *end);
void process_let_go(struct end *end);
bool process_keep(struct end *end);

/* program.c */
bool read_byte(struct end *end);
bool read_bytes(struct end *end);
bool peek(struct end *end);
bool splice_out(struct end *end);
bool write_byte(struct end *end);
bool splice_byte(struct end *end);
bool read_directly(struct end *end);
bool write_directly(struct end *end);

/* moves.c. A rank's moves are free once those of all lower ranks are exhausted. */
enum rank {
	RANK_DUE,
	RANK_TIMER, /* any sooner, it counts as a disturbance */
	RANK_RECOVERY, /* free at any time, but nobody may count on it */
	RANK_FINALE, /* never sooner */
	RANK_DISTURBANCE,
};

struct move {
	const char *name;
	bool (*make)(struct end *end); /* false, with nothing changed, when it does not apply */
	enum rank rank;
	bool interrupts; /* coming within a step is no preemption */
};

extern const struct move moves[];
extern const unsigned move_count;

void world_begin(void);

/* verdict.c */
void judge_byte(struct end *end, uint8_t byte);
void judge_end_of_stream(struct end *end);
void judge_error(struct end *end, int error);
/* No move of this rank or a lower one is left. */
void judge_rest(enum rank rank);
