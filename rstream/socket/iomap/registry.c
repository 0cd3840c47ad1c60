/* Which sockets have an iomap, and what a close or a fork does to one. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "rstream/socket/iomap/iomap.h"

/* No other lock of an iomap's is taken under it. */
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct iomap *_Atomic first;

static ino_t inode_of(int fd)
{
	struct stat status;
	int saved = errno;
	bool is_socket = !fstat(fd, &status) && S_ISSOCK(status.st_mode);

	errno = saved;
	return is_socket ? status.st_ino : 0;
}

bool iomap_is_open(const struct iomap *self)
{
	return self->phase != IOMAP_CLOSED && inode_of(self->fd) == self->inode;
}

static void init_locks(struct iomap *self)
{
	pthread_condattr_t monotonic;

	pthread_mutex_init(&self->lock, NULL);
	pthread_mutex_init(&self->writing, NULL);
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&self->changed, &monotonic);
	pthread_condattr_destroy(&monotonic);
}

static void replace_side(struct iomap *self, int side, int fd)
{
	int state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
	if (self->sides[side] >= 0)
		self->engine->close(self->sides[side]);
	self->sides[side] = fd;
	pthread_setcancelstate(state, NULL);
}

static void lock_registry(void)
{
	pthread_mutex_lock(&registry_lock);
}

static void unlock_registry(void)
{
	pthread_mutex_unlock(&registry_lock);
}

/* The thread that places bytes stays with the parent, and so do the lanes and the mappings. */
static void disown_all(void)
{
	int saved = errno;

	for (struct iomap *self = first; self; self = self->next) {
		init_locks(self);
		self->holds = 1;
		/* Another thread may have been changing them, so they are not freed. */
		self->regions = (struct iomap_regions){ 0 };
		if (self->phase != IOMAP_UNCONNECTED)
			self->phase = IOMAP_INHERITED;
		for (int side = 0; side < SIDES; side++)
			replace_side(self, side, -1);
	}
	unlock_registry();
	errno = saved;
}

static void watch_forks(void)
{
	pthread_atfork(lock_registry, unlock_registry, disown_all);
}

void iomap_set_side(struct iomap *self, int side, int fd)
{
	lock_registry();
	replace_side(self, side, fd);
	unlock_registry();
}

void iomap_move_side(struct iomap *self, int side, int from)
{
	lock_registry();
	replace_side(self, side, self->sides[from]);
	self->sides[from] = -1;
	unlock_registry();
}

void iomap_hold(struct iomap *self)
{
	lock_registry();
	self->holds++;
	unlock_registry();
}

void iomap_release(struct iomap *self)
{
	lock_registry();
	bool last = !--self->holds;

	for (int side = 0; last && side < SIDES; side++)
		replace_side(self, side, -1);
	unlock_registry();
	if (last) {
		free(self->regions.items);
		free(self);
	}
}

void iomap_retire(struct iomap *self)
{
	pthread_mutex_lock(&self->lock);
	bool listed = self->phase != IOMAP_CLOSED;

	self->phase = IOMAP_CLOSED;
	pthread_cond_broadcast(&self->changed);
	pthread_mutex_unlock(&self->lock);
	if (!listed)
		return;
	lock_registry();
	if (first == self)
		first = self->next;
	for (struct iomap *other = first; other; other = other->next)
		if (other->next == self)
			other->next = self->next;
	self->holds--;
	for (int side = 0; side <= SIDE_LISTENER; side++)
		if (self->sides[side] >= 0)
			self->engine->shutdown(self->sides[side], SHUT_RDWR);
	unlock_registry();
}

static struct iomap *hold_listed(int fd)
{
	struct iomap *self = first;

	while (self && self->fd != fd)
		self = self->next;
	if (self)
		self->holds++;
	return self;
}

struct iomap *iomap_find(int fd)
{
	if (likely(!load_relaxed(&first)))
		return NULL;
	lock_registry();
	struct iomap *self = hold_listed(fd);

	unlock_registry();
	if (!self || self->inode == inode_of(fd))
		return self;
	/* Under the preload, libc's close has given the number to something else. */
	iomap_retire(self);
	iomap_release(self);
	return NULL;
}

struct iomap *iomap_find_or_add(const struct engine *engine, int fd)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct iomap *self = iomap_find(fd);

	if (self)
		return self;
	pthread_once(&once, watch_forks);
	struct iomap *fresh = malloc(sizeof *fresh);

	if (!fresh)
		return NULL;
	*fresh = (struct iomap){ .engine = engine, .fd = fd, .inode = inode_of(fd), .holds = 2 };
	init_locks(fresh);
	for (int side = 0; side < SIDES; side++)
		fresh->sides[side] = -1;
	lock_registry();
	self = hold_listed(fd);
	if (!self) {
		fresh->next = first;
		first = fresh;
	}
	unlock_registry();
	if (!self)
		return fresh;
	free(fresh);
	return self;
}
