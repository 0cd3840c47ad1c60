#include "rstream/base/hidden.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/resource.h>

#include "rstream/base/sys.h"

/* Higher numbers would only grow the kernel's table, which every fork copies. */
enum { CEILING = 1 << 15, SHARE = 8, MARGIN = 8 };

struct lock hidden_lock = LOCK_OF(RANK_HIDDEN);
static _Atomic uint64_t bitmap[CEILING / 64];
static _Atomic bool ceded;
static _Atomic int count, crowded_from = INT_MAX, crowded_until;

int hidden_top(uint64_t limit)
{
	return least(limit, CEILING);
}

int hidden_floor(int top)
{
	return top - top / SHARE;
}

static int mark(int fd)
{
	bitmap[fd / 64] |= UINT64_C(1) << fd % 64;
	count++;
	return fd;
}

static int copy_high(int fd)
{
	struct rlimit limit;

	if (sys(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit))
		return -EMFILE;

	int top = hidden_top(limit.rlim_cur), floor = hidden_floor(top);
	long high = count < top / SHARE ? sys(fcntl, fd, F_DUPFD_CLOEXEC, floor) : -EMFILE;

	if (high >= top)
		sys(close, high);
	if (high < 0 || high >= top)
		return -EMFILE;
	crowded_from = limit.rlim_cur < CEILING + CEILING / SHARE ? floor - MARGIN : INT_MAX;
	crowded_until = top;
	return mark(high);
}

int hidden_adopt(long fd)
{
	check_held(&hidden_lock);
	if (fd < 0)
		return fd;

	int high = copy_high(fd);

	sys(close, fd);
	return high;
}

int hidden_mark(long fd)
{
	check_held(&hidden_lock);
	return fd >= 0 && fd < CEILING ? mark(fd) : hidden_adopt(fd);
}

int hidden_copy(int fd)
{
	lock(&hidden_lock);
	int high = copy_high(fd);

	unlock(&hidden_lock);
	return high;
}

static void unmark(int fd)
{
	bitmap[fd / 64] &= ~(UINT64_C(1) << fd % 64);
	count--;
}

static void drop(int fd)
{
	unmark(fd);
	sys(close, fd);
}

void hidden_cede(int fd)
{
	check_held(&hidden_lock);
	if (!hidden_is(fd))
		return;
	unmark(fd);
	ceded = true;
}

bool hidden_any_ceded(void)
{
	return atomic_exchange(&ceded, false);
}

void hidden_close(int *fd)
{
	if (*fd < 0)
		return;
	lock(&hidden_lock);
	if (hidden_is(*fd))
		drop(*fd);
	unlock(&hidden_lock);
	*fd = -1;
}

int hidden_unless_failed(int fd, long result)
{
	if (fd < 0 || result >= 0)
		return fd;
	hidden_close(&fd);
	return result;
}

bool hidden_are_scarce(void)
{
	return count >= crowded_until / SHARE / 4 * 3;
}

bool hidden_is(int fd)
{
	return (unsigned)fd < CEILING && load_relaxed(&count) && load_relaxed(&bitmap[fd / 64]) >> fd % 64 & 1;
}

int hidden_next(unsigned fd)
{
	for (; fd < CEILING && count; fd = (fd | 63) + 1) {
		uint64_t rest = bitmap[fd / 64] >> fd % 64;

		if (rest)
			return fd + __builtin_ctzll(rest);
	}
	return -1;
}

bool hidden_crowded_by(int fd)
{
	return fd >= load_relaxed(&crowded_from) && fd < crowded_until && count;
}

void hidden_drop_all(void)
{
	for (int fd = hidden_next(0); fd >= 0; fd = hidden_next(fd))
		drop(fd);
}
