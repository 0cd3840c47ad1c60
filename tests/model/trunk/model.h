/*
 * Streams on the real trunk (rstream/link/trunk/), one step at a time. There are two pairs of peers. Harm is done only
 * to the first, and the second must never notice. A broken promise aborts.
 */
#pragma once

#include "rstream/base/lock.h"
#include "rstream/link/trunk/trunk.h"
#include "tests/fuzz/fuzz.h"

/* Where each pair begins among the parties. */
enum { VICTIMS = 0, BYSTANDERS = 2, PARTIES = 4 };
enum { MODEL_STREAMS = 8, MODEL_MESSAGES = 64 };

/* One end of a stream. */
struct end {
	struct lock lock;
	struct link_owner owner;
	struct party *party;
	struct end *other;
	struct link *link;
	const struct queue_limits *limits;
	struct link_view woken; /* the link as its owner was last told of it */
	uint64_t handle, salt, written, consumed;
	uint64_t replay_from; /* the link's `acked` when it began to leave */
	bool has_left; /* it froze or closed a link that both ends were using, while its process lived */
	bool addressed, ready, leaving, awaited; /* the last: a message to it is on its way */
};

struct party {
	struct trunk_set trunks;
	struct tuple anchor;
	struct party *other;
	struct end ends[MODEL_STREAMS];
	struct message inbox[MODEL_MESSAGES];
	unsigned put, taken;
	bool harmed, deceived, gone, dead;
	uint64_t silence; /* of its control channel */
};

extern struct party model_parties[PARTIES];

/* A durable trunk is one as on `sockets`; the other kind is as on RDMA. A roomy one has a ring of four windows. */
enum { MODEL_DURABLE = 1, MODEL_SEALED = 2, MODEL_ROOMY = 4, MODEL_KINDS = 8 };

void model_begin(unsigned kind);
/* Takes one step, of the input's choice. With `lies`, that may be a forged frame or message. */
void model_step(struct fuzz_input *input, bool lies);
/* Checks that every byte arrives or its link fails, that the trunks come to rest, and that nothing is left over. */
void model_finish(void);

/* The steps, for tests that choose their own. Writing and reading return how many bytes they moved. */
void model_offer(struct end *end, uint32_t window);
size_t model_write(struct end *end, size_t length);
size_t model_stage(struct end *end, size_t length);
size_t model_read(struct end *end, size_t length);
void model_freeze(struct end *end);
void model_close(struct end *end);
void model_hear(struct party *party);
void model_cut(struct party *party, bool silent);
/* Its process dies, and its peer sees the channel end. */
void model_kill(struct party *party);
void model_lose_peer(struct party *party);
bool model_forge(struct party *party, size_t skip, const void *bytes, size_t length);
/* Pushes frames, and delivers all that is under way. No timer fires, and no program reads. */
void model_settle(void);
/* The same, with timers until none is set. */
void model_rest(void);
