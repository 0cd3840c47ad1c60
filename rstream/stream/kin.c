#include "rstream/stream/kin.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/stream/local.h"

/* The cells of one fork. Each process unmaps them when it has closed the last of their files. */
struct arena {
	struct cell *cells;
	size_t capacity, given, open;
};

struct lock kin_lock;
static struct pool arenas = POOL_OF(struct arena);
static struct arena *newest;
static _Atomic uint64_t our_name;
static uint64_t pid_space;

bool kin_reserve(size_t cells)
{
	newest = cells ? pool_get(&arenas) : NULL;
	if (!newest)
		return !cells;
	*newest = (struct arena){ .capacity = cells };
	newest->cells =
		mmap(NULL, cells * sizeof(struct cell), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (newest->cells != MAP_FAILED)
		return true;
	pool_put(&arenas, newest);
	newest = NULL;
	return false;
}

static void publish_grip(const struct kin *kin)
{
	struct cell *cell = kin->cell;

	if (kin->grip) {
		cell->owner_name = our_name;
		cell->pid_space = pid_space;
		cell->owner = sys(getpid);
		cell->peer = kin->peer;
	}
	cell->grip = kin->grip;
	if (!kin->grip && cell->users > 1)
		sys(futex, &cell->grip, FUTEX_WAKE, INT32_MAX);
}

static void set_user(struct kin *kin, bool user)
{
	if (kin->cell && user != kin->user)
		kin->cell->users += user ? 1 : -1;
	kin->user = user;
}

void kin_share(struct kin *kin, bool used)
{
	if (!kin->cell && newest && newest->given < newest->capacity) {
		kin->cell = &newest->cells[newest->given++];
		kin->arena = newest;
		kin->user = false;
		newest->open++;
		publish_grip(kin);
	}
	set_user(kin, used);
}

void kin_note_birth(void)
{
	/* A parent in another PID namespace has no id in this one. */
	if (sys(getppid) == 0)
		pid_space = local_random();
}

static bool is_gone(int process)
{
	return process > 0 && sys(kill, process, 0) == -ESRCH;
}

static bool shares_process_ids(const struct cell *cell)
{
	return cell->pid_space == pid_space;
}

/* Asks the owner's service thread to look at its cells. False when there is no such thread any more. */
static bool poke(const struct cell *cell)
{
	struct local_name name = local_process_name(cell->owner_name);
	int fd = sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	long sent = sys(sendto, fd, "", 1, MSG_NOSIGNAL, &name.address, name.length);

	if (fd >= 0)
		sys(close, fd);
	return sent != -ECONNREFUSED && !(shares_process_ids(cell) && is_gone(cell->owner));
}

bool kin_claim(struct kin *kin)
{
	struct cell *cell = kin->cell;
	struct timespec pause = clock_timespec(20 * MILLISECOND);
	uint32_t grip;

	lock(&kin_lock);
	set_user(kin, true);
	unlock(&kin_lock);
	while (cell && !kin->grip && (grip = cell->grip)) {
		if (poke(cell)) {
			sys(futex, &cell->grip, FUTEX_WAIT, grip, &pause);
			continue;
		}
		/* The owner's peer may be mending the stream past the counters, so it stays on the kernel. */
		grip = atomic_exchange(&cell->grip, GRIP_NONE);
		if (!grip)
			return true;
		cell->pin = REASON_SHARED;
		cell->orphaned = true;
		return grip == GRIP_LINK && shares_process_ids(cell) && !is_gone(cell->peer);
	}
	return true;
}

void kin_leave(struct kin *kin)
{
	lock(&kin_lock);
	set_user(kin, false);
	unlock(&kin_lock);
}

void kin_drop(struct kin *kin)
{
	if (!kin->cell)
		return;
	lock(&kin_lock);
	set_user(kin, false);
	if (--kin->arena->open == 0) {
		munmap(kin->arena->cells, kin->arena->capacity * sizeof(struct cell));
		pool_put(&arenas, kin->arena);
	}
	kin->cell = NULL;
	unlock(&kin_lock);
}

bool kin_grip(struct kin *kin, enum grip grip, int peer)
{
	bool first = grip && !kin->grip, taken = true;

	if (grip == kin->grip)
		return true;
	lock(&kin_lock);
	if (first && kin->cell && (!kin->user || kin_is_contested(kin))) {
		unlock(&kin_lock);
		return false;
	}
	kin->grip = grip;
	kin->peer = peer;
	if (kin->cell)
		publish_grip(kin);
	if (first && kin_is_contested(kin)) {
		kin->grip = GRIP_NONE;
		publish_grip(kin);
		taken = false;
	}
	unlock(&kin_lock);
	return taken;
}

void kin_pin(struct kin *kin, enum reason reason)
{
	if (kin->cell && !kin->cell->pin)
		kin->cell->pin = reason;
}

int kin_listen(void)
{
	our_name = local_random();

	struct local_name name = local_process_name(our_name);
	int fd = HIDDEN(sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));

	if (fd >= 0 && sys(bind, fd, &name.address, name.length))
		hidden_close(&fd);
	return fd;
}
