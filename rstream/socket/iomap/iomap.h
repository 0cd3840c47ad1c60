/*
 * riomap and riowrite, for libfabsock.so. They put nothing into the program's stream. Each direction has a lane:
 * another rsocket to the same peer, on which riowrite sends its bytes and waits until a thread there has placed them.
 * So no write is under way between two calls, and order, hand-back and close need no care.
 *
 * Like a program, this uses the engine only through its calls. Errors are negative errnos.
 */
#pragma once

#include <pthread.h>

#include "rstream/protocol/iomap.h"
#include "rstream/socket/engine.h"

enum { IOMAP_PATIENCE_SECONDS = 10, IOMAP_MOST = UINT16_MAX, IOMAP_CALLERS = 8 };

enum iomap_phase {
	IOMAP_UNCONNECTED,
	IOMAP_JOINING,
	IOMAP_JOINED,
	IOMAP_ALONE, /* there will be no lanes, for `error` */
	IOMAP_INHERITED, /* in a fork child */
	IOMAP_CLOSED,
};

/* The first two are the lanes. */
enum { SIDE_LISTENER = LANES, SIDE_CALLER, SIDES = SIDE_CALLER + IOMAP_CALLERS };

/* One rsocket that has RDMA_IOMAPSIZE or a mapping. */
struct iomap {
	const struct engine *engine;
	int fd;
	ino_t inode;
	bool server;

	/* Under the registry's lock. */
	struct iomap *next;
	unsigned holds;
	int sides[SIDES]; /* descriptors, or -1 */

	pthread_mutex_t lock; /* held while bytes are placed */
	pthread_cond_t changed; /* the phase */
	enum iomap_phase phase;
	int error;
	unsigned limit;
	struct iomap_regions regions;
	uint64_t awaited_until; /* the lanes, by riowrite */

	pthread_mutex_t writing; /* before `lock` */
	_Atomic int write_error; /* the outgoing lane has ended */
};

static inline int iomap_lane(const struct iomap *self, bool outgoing)
{
	return self->sides[self->server == outgoing ? LANE_TO_CLIENT : LANE_TO_SERVER];
}

/* registry.c. Both return it held, or NULL. */
struct iomap *iomap_find(int fd);
struct iomap *iomap_find_or_add(const struct engine *engine, int fd);
void iomap_hold(struct iomap *self);
void iomap_release(struct iomap *self);
/* Ends it, and wakes its threads. No byte is placed afterwards. */
void iomap_retire(struct iomap *self);
/* With its lock: false once the socket is closed, also by libc's close. */
bool iomap_is_open(const struct iomap *self);
/* Closes a side and gives its place to `fd`, which may be -1; or moves another side there. */
void iomap_set_side(struct iomap *self, int side, int fd);
void iomap_move_side(struct iomap *self, int side, int from);

/* join.c. On its own thread: makes the lanes. */
int iomap_join(struct iomap *self);

/* lanes.c. On its own thread: places the peer's writes until the lane ends. */
void iomap_place(struct iomap *self);
/* With `writing`. Returns how many bytes were placed. */
long iomap_transmit(struct iomap *self, const char *bytes, size_t size, uint64_t offset, int flags);

/* calls.c. These keep errno. */
int iomap_set_limit(const struct engine *engine, int fd, unsigned limit);
unsigned iomap_limit(int fd);
void iomap_accepted(int listener, int fd);
void iomap_connecting(int fd);
void iomap_shut(int fd);
void iomap_close(int fd);
off_t iomap_map(const struct engine *engine, int fd, void *memory, size_t size, int protection, off_t offset);
int iomap_unmap(int fd, const void *memory, size_t size);
long iomap_write(int fd, const void *bytes, size_t size, off_t offset, int flags);
