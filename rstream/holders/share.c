#include "rstream/holders/share.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/random.h"
#include "rstream/base/sys.h"
#include "rstream/holders/ledger.h"
#include "rstream/holders/stamp.h"
#include "rstream/peer/local.h"

/* The cells of one fork. Each process unmaps them when it has closed the last of their files. */
struct share_arena {
	struct share_cell *cells;
	size_t capacity, given, open;
};

struct lock share_lock = LOCK_OF(RANK_FORK_SHARE);
static struct pool arenas = POOL_OF(struct share_arena);
static struct share_arena *newest;
static _Atomic uint64_t our_name;
static uint64_t pid_space;

bool share_reserve(size_t cells)
{
	newest = cells ? pool_get(&arenas) : NULL;
	if (!newest)
		return !cells;
	*newest = (struct share_arena){ .capacity = cells };
	newest->cells = mmap(NULL, cells * sizeof(struct share_cell), PROT_READ | PROT_WRITE,
			     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (newest->cells != MAP_FAILED)
		return true;
	pool_put(&arenas, newest);
	newest = NULL;
	return false;
}

static void publish_ownership(const struct fork_share *share)
{
	struct share_cell *cell = share->cell;

	if (share->ownership) {
		cell->owner_name = our_name;
		cell->pid_space = pid_space;
		cell->owner = sys(getpid);
		cell->peer = share->peer;
	}
	cell->ownership = share->ownership;
	if (!share->ownership && cell->users > 1)
		sys(futex, &cell->ownership, FUTEX_WAKE, INT32_MAX);
}

static bool is_on_loan(struct fork_share *share)
{
	uint64_t loan = share->loan;

	if (loan && ledger_is_repaid(loan))
		atomic_compare_exchange_strong(&share->loan, &loan, 0);
	return share->loan;
}

static void set_user(struct fork_share *share, bool user)
{
	/* Relatives know nothing of a loan, and only the lender's use keeps them on the kernel. */
	if (share->cell && !user && is_on_loan(share) && !share->cell->pin)
		share->cell->pin = REASON_EXEC;
	if (share->cell && user != share->user)
		share->cell->users += user ? 1 : -1;
	share->user = user;
}

void share_share(struct fork_share *share, bool used)
{
	if (!share->cell && newest && newest->given < newest->capacity) {
		share->cell = &newest->cells[newest->given++];
		share->arena = newest;
		share->user = false;
		share->cell->overdue = share->overdue;
		newest->open++;
		publish_ownership(share);
	}
	set_user(share, used);
}

struct fork_share share_inherited(const struct fork_share *share)
{
	return (struct fork_share){
		.cell = share->cell, .arena = share->arena, .borrowed = share->borrowed, .came_by = share->came_by
	};
}

void share_note_birth(void)
{
	/* A parent in another PID namespace has no id in this one. */
	if (sys(getppid) == 0)
		pid_space = random_number();
}

static bool is_gone(int process)
{
	return process > 0 && sys(kill, process, 0) == -ESRCH;
}

static bool shares_process_ids(const struct share_cell *cell)
{
	return cell->pid_space == pid_space;
}

/* A peer in a PID namespace that ours does not contain has no id here, and may have died with bytes on the link. */
static bool peer_is_seen_alive(const struct share_cell *cell)
{
	return shares_process_ids(cell) && cell->peer > 0 && !is_gone(cell->peer);
}

/* Asks the owner's service thread to look at its cells. False when there is no such thread any more. */
static bool poke(const struct share_cell *cell)
{
	struct local_name name = local_process_name(cell->owner_name);
	int fd = sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	long sent = sys(sendto, fd, "", 1, MSG_NOSIGNAL, &name.address, name.length);

	if (fd >= 0)
		sys(close, fd);
	return sent != -ECONNREFUSED && !(shares_process_ids(cell) && is_gone(cell->owner));
}

enum share_claim share_claim_until(struct fork_share *share, uint64_t deadline)
{
	struct share_cell *cell = share->cell;
	uint32_t ownership;

	lock(&share_lock);
	set_user(share, true);
	unlock(&share_lock);
	while (cell && !share->ownership && (ownership = cell->ownership)) {
		if (poke(cell)) {
			uint64_t left = clock_left(deadline);
			struct timespec pause = clock_timespec(least(left, SHARE_RETRY));

			if (!left)
				return SHARE_STILL_OWNED;
			sys(futex, &cell->ownership, FUTEX_WAIT, ownership, &pause);
			continue;
		}
		/* The owner's peer may be mending the stream past the counters, so it stays on the kernel. */
		ownership = atomic_exchange(&cell->ownership, OWNERSHIP_NONE);
		if (!ownership)
			return SHARE_CLAIMED;
		cell->pin = REASON_SHARED;
		cell->orphaned = true;
		return ownership == OWNERSHIP_SAFE && peer_is_seen_alive(cell) ? SHARE_CLAIMED : SHARE_BYTES_LOST;
	}
	return SHARE_CLAIMED;
}

/* One wait tells of all the owner's sockets, or a call that concerns thousands of them would wait for each. */
struct silent_owner {
	_Atomic uint64_t name, until;
};

/* It counts its sleeps, so that time in which this process was stopped as well is not held against the owner. */
static enum share_claim claim_within(struct fork_share *share, uint64_t patience, struct silent_owner *silent)
{
	const struct share_cell *cell = share->cell;
	enum share_claim claim = share_claim_until(share, 0);

	if (claim != SHARE_STILL_OWNED)
		return claim;
	if (cell->owner_name == silent->name && clock_left(silent->until))
		patience = 0;
	for (uint64_t waited = 0; claim == SHARE_STILL_OWNED && waited < patience; waited += SHARE_RETRY)
		claim = share_claim_until(share, clock_now() + SHARE_RETRY);
	if (claim == SHARE_STILL_OWNED) {
		silent->name = cell->owner_name;
		silent->until = clock_now() + SECOND;
	}
	return claim;
}

enum share_claim share_claim_briefly(struct fork_share *share)
{
	static struct silent_owner silent;

	return claim_within(share, SHARE_PATIENCE, &silent);
}

bool share_claim(struct fork_share *share)
{
	static struct silent_owner silent;
	enum share_claim claim = claim_within(share, SHARE_LONGEST_WAIT, &silent);

	if (claim != SHARE_STILL_OWNED)
		return claim == SHARE_CLAIMED;
	/* The anchor repeats nothing to its reader then, and the owner's audit finds a write that came too early. */
	share->cell->pin = REASON_SHARED;
	return share->cell->ownership != OWNERSHIP_HAZARD;
}

void share_set_overdue(struct fork_share *share, enum direction direction, bool overdue)
{
	lock(&share_lock);
	share->overdue = (share_overdue(share) & ~(1U << direction)) | (unsigned)overdue << direction;
	if (share->cell)
		share->cell->overdue = share->overdue;
	unlock(&share_lock);
}

void share_leave(struct fork_share *share)
{
	lock(&share_lock);
	set_user(share, false);
	unlock(&share_lock);
}

void share_drop(struct fork_share *share)
{
	if (!share->cell)
		return;
	lock(&share_lock);
	set_user(share, false);
	if (--share->arena->open == 0) {
		munmap(share->arena->cells, share->arena->capacity * sizeof(struct share_cell));
		pool_put(&arenas, share->arena);
	}
	share->cell = NULL;
	unlock(&share_lock);
}

bool share_set_ownership(struct fork_share *share, enum ownership ownership, int peer)
{
	bool first = ownership && !share->ownership, taken = true;

	if (ownership == share->ownership)
		return true;
	lock(&share_lock);
	if (first && ((share->cell && !share->user) || share_is_contested(share))) {
		unlock(&share_lock);
		return false;
	}
	share->ownership = ownership;
	share->peer = peer;
	if (share->cell)
		publish_ownership(share);
	if (first && share_is_contested(share)) {
		share->ownership = OWNERSHIP_NONE;
		publish_ownership(share);
		taken = false;
	}
	unlock(&share_lock);
	return taken;
}

void share_pin(struct fork_share *share, enum reason reason)
{
	if (share->cell && !share->cell->pin)
		share->cell->pin = reason;
	if (share->borrowed)
		ledger_default();
	share->went_to = 0;
}

enum reason share_obstacle(struct fork_share *share, int fd)
{
	uint64_t released;

	if (share->came_by && stamp_read(fd, STAMP_RELEASED, &released) && released == share->came_by)
		share->came_by = 0;
	if (share->came_by)
		return REASON_PASSED;
	if (is_on_loan(share))
		return REASON_EXEC;
	return share_is_contested(share) ? REASON_SHARED : REASON_NONE;
}

int share_listen(void)
{
	our_name = random_number();

	struct local_name name = local_process_name(our_name);
	int fd = HIDDEN(sys(socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));

	if (fd >= 0 && sys(bind, fd, &name.address, name.length))
		hidden_close(&fd);
	return fd;
}

/* Setting these options, even to what they are, has the kernel wake whoever watches for what is ready. */
static void give_edges(int fd)
{
	static const int options[][2] = { { IPPROTO_TCP, TCP_NOTSENT_LOWAT }, { SOL_SOCKET, SO_RCVLOWAT } };

	for (size_t i = 0; i < ARRAY_LENGTH(options); i++) {
		int value = 0;

		if (sys(getsockopt, fd, options[i][0], options[i][1], &value, &(socklen_t){ sizeof value }) == 0)
			sys(setsockopt, fd, options[i][0], options[i][1], &value, sizeof value);
	}
}

void share_catch_up(const struct fork_share *share, int fd)
{
	struct share_cell *cell = share->cell;

	if (likely(!cell) || share->ownership)
		return;

	int owed = cell->shutdowns;

	if (owed)
		sys(shutdown, fd, owed - 1);
	if (atomic_exchange(&cell->refused, false))
		give_edges(fd);
}
