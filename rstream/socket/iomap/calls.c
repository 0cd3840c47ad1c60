/* What rsocket.c asks of an iomap, and the life of its thread. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "rstream/base/clock.h"
#include "rstream/socket/iomap/iomap.h"

/* Runs a statement, which must not return, on a held iomap if there is one, with its lock. It keeps errno. */
#define WITH_IOMAP(name, found, action)                                                                                \
	do {                                                                                                           \
		int saved_errno = errno;                                                                               \
		struct iomap *name = found; /* NOLINT(bugprone-macro-parentheses): it is declared here */              \
		if (name) {                                                                                            \
			pthread_mutex_lock(&(name)->lock);                                                             \
			action;                                                                                        \
			pthread_mutex_unlock(&(name)->lock);                                                           \
			iomap_release(name);                                                                           \
		}                                                                                                      \
		errno = saved_errno;                                                                                   \
	} while (0)

/* With the lock. */
static void settle(struct iomap *self, int error)
{
	if (self->phase != IOMAP_JOINING)
		return;
	self->phase = error ? IOMAP_ALONE : IOMAP_JOINED;
	self->error = error;
	pthread_cond_broadcast(&self->changed);
}

static void *run(void *argument)
{
	struct iomap *self = argument;
	int error = iomap_join(self);

	pthread_mutex_lock(&self->lock);
	settle(self, error);
	bool joined = self->phase == IOMAP_JOINED;

	pthread_mutex_unlock(&self->lock);
	if (joined)
		iomap_place(self);
	pthread_mutex_lock(&self->lock);
	bool open = iomap_is_open(self);

	pthread_mutex_unlock(&self->lock);
	if (!open)
		iomap_retire(self);
	iomap_release(self);
	return NULL;
}

/* With the lock. The thread takes no signal but the faults that the engine turns into EFAULT. */
static void start(struct iomap *self, bool server)
{
	sigset_t blocked, before;
	pthread_t thread;

	if (self->phase != IOMAP_UNCONNECTED || !self->limit)
		return;
	self->phase = IOMAP_JOINING;
	self->server = server;
	sigfillset(&blocked);
	sigdelset(&blocked, SIGSEGV);
	sigdelset(&blocked, SIGBUS);
	iomap_hold(self);
	pthread_sigmask(SIG_SETMASK, &blocked, &before);
	int error = pthread_create(&thread, NULL, run, self);

	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (error) {
		settle(self, -ENOMEM);
		iomap_release(self);
	} else {
		pthread_detach(thread);
	}
}

/* The kernel's state of a TCP socket, or a negative errno. It keeps errno. */
static int state_of(int fd)
{
	uint8_t state = 0;
	int saved = errno, error = getsockopt(fd, IPPROTO_TCP, TCP_INFO, &state, &(socklen_t){ 1 }) ? errno : 0;

	errno = saved;
	return error == EBADF || error == ENOTSOCK ? -error : error ? -EOPNOTSUPP : state;
}

int iomap_set_limit(const struct engine *engine, int fd, unsigned limit)
{
	int state = state_of(fd), result = -ENOMEM;

	limit = least(limit, IOMAP_MOST);
	if (state < 0 || limit == iomap_limit(fd))
		return state < 0 ? state : 0;
	if (state != TCP_CLOSE && state != TCP_LISTEN)
		return -EISCONN;
	WITH_IOMAP(self, iomap_find_or_add(engine, fd), (self->limit = limit, result = 0));
	return result;
}

unsigned iomap_limit(int fd)
{
	unsigned limit = 0;

	WITH_IOMAP(self, iomap_find(fd), limit = self->limit);
	return limit;
}

void iomap_accepted(int listener, int fd)
{
	const struct engine *engine = NULL;
	unsigned limit = 0;

	WITH_IOMAP(self, iomap_find(listener), (engine = self->engine, limit = self->limit));
	if (limit)
		WITH_IOMAP(self, iomap_find_or_add(engine, fd), (self->limit = limit, start(self, true)));
}

void iomap_connecting(int fd)
{
	WITH_IOMAP(self, iomap_find(fd), start(self, false));
}

void iomap_shut(int fd)
{
	WITH_IOMAP(self, iomap_find(fd), self->write_error = -EPIPE);
}

void iomap_close(int fd)
{
	int saved = errno;
	struct iomap *self = iomap_find(fd);

	if (self) {
		iomap_retire(self);
		iomap_release(self);
	}
	errno = saved;
}

static int add_region(struct iomap *self, const struct iomap_region *region)
{
	struct iomap_regions *regions = &self->regions;
	int error = iomap_admit(regions, region, self->limit);

	if (region->writable && (!self->limit || self->phase == IOMAP_INHERITED))
		return -EOPNOTSUPP;
	if (error)
		return error;
	struct iomap_region *items = realloc(regions->items, (regions->count + 1) * sizeof *items);

	if (!items)
		return -ENOMEM;
	regions->items = items;
	items[regions->count++] = *region;
	return 0;
}

off_t iomap_map(const struct engine *engine, int fd, void *memory, size_t size, int protection, off_t offset)
{
	struct iomap_region region = { memory, offset == -1 ? (uintptr_t)memory : (uint64_t)offset, size, protection };
	int state = state_of(fd), error = -ENOMEM;

	if (state < 0)
		return state;
	if (protection & ~PROT_WRITE)
		return -EINVAL;
	if (state == TCP_CLOSE || state == TCP_LISTEN)
		return -ENOTCONN;
	WITH_IOMAP(self, iomap_find_or_add(engine, fd), error = add_region(self, &region));
	return error ?: (off_t)region.offset;
}

int iomap_unmap(int fd, const void *memory, size_t size)
{
	bool removed = false;

	WITH_IOMAP(self, iomap_find(fd), removed = iomap_remove(&self->regions, memory, size));
	if (removed)
		return 0;
	int state = state_of(fd);

	return state < 0 ? state : -EINVAL;
}

/* With the lock. Only the first writes wait in vain for a peer that has no riomap. */
static int await_lanes(struct iomap *self)
{
	if (self->phase == IOMAP_UNCONNECTED)
		return self->limit ? -ENOTCONN : -EOPNOTSUPP;
	self->awaited_until = self->awaited_until ?: clock_now() + IOMAP_PATIENCE_SECONDS * SECOND;
	struct timespec until = clock_timespec(self->awaited_until);

	while (self->phase == IOMAP_JOINING && !pthread_cond_timedwait(&self->changed, &self->lock, &until))
		continue;
	if (self->phase == IOMAP_CLOSED)
		return -EBADF;
	return self->phase == IOMAP_JOINED || self->phase == IOMAP_ALONE ? self->error : -EOPNOTSUPP;
}

static long write_held(struct iomap *self, const void *bytes, size_t size, off_t offset, int flags)
{
	if (offset < 0 || size > (uint64_t)(INT64_MAX - offset))
		return -EINVAL;
	pthread_mutex_lock(&self->lock);
	long result = self->write_error ?: await_lanes(self);

	pthread_mutex_unlock(&self->lock);
	if (result)
		return result;
	pthread_mutex_lock(&self->writing);
	result = iomap_transmit(self, bytes, size, offset, flags);
	pthread_mutex_unlock(&self->writing);
	return result;
}

long iomap_write(int fd, const void *bytes, size_t size, off_t offset, int flags)
{
	int saved = errno, state;
	struct iomap *self = iomap_find(fd);

	if (!self) {
		state = state_of(fd);
		return state < 0 ? state : -EOPNOTSUPP;
	}
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	long result = write_held(self, bytes, size, offset, flags);

	iomap_release(self);
	pthread_setcancelstate(state, NULL);
	errno = saved;
	return result;
}
