#include "rstream/socket/epoll/loan.h"

#include <fcntl.h>
#include <sys/vfs.h>

#include "rstream/base/sys.h"
#include "rstream/socket/epoll/set.h"

enum { MARK_NONE, MARK_REPAID = 64, ANONYMOUS_FILES = 0x09041934 };

static long mark_of(uint64_t key)
{
	return 1 + key % (MARK_REPAID - 1);
}

bool loan_begin(struct set *set, int fd, uint64_t key)
{
	long self = sys(getpid);

	return set->made_elsewhere && set->share.cell && !set->nest.count && sys(fcntl, fd, F_GETSIG) == MARK_NONE &&
	       !sys(fcntl, fd, F_SETOWN, self) && !sys(fcntl, fd, F_SETSIG, mark_of(key)) &&
	       atomic_compare_exchange_strong(&set->share.cell->pin, &(uint32_t){ REASON_NONE }, REASON_EXEC);
}

static bool is_ours(int fd)
{
	struct statfs system;

	return sys(fcntl, fd, F_GETSIG) > MARK_NONE && sys(fcntl, fd, F_GETOWN) == sys(getpid) &&
	       !sys(fstatfs, fd, &system) && system.f_type == ANONYMOUS_FILES;
}

bool loan_has_come(int fd, uint64_t (*own_key)(void))
{
	return is_ours(fd) && sys(fcntl, fd, F_GETSIG) == mark_of(own_key());
}

/* Any use clears `inherited`, and a fork gives the set a cell. */
void loan_repay(struct set *set, int fd)
{
	if (unlikely(set->inherited) && !set->share.cell && !set->made_elsewhere && is_ours(fd))
		sys(fcntl, fd, F_SETSIG, MARK_REPAID);
}

void loan_review(struct set *set)
{
	if (likely(share_pin_of(&set->share) != REASON_EXEC))
		return;
	lock(&set->descriptor_lock);
	if (sys(fcntl, set->fd, F_GETSIG) == MARK_REPAID)
		atomic_compare_exchange_strong(&set->share.cell->pin, &(uint32_t){ REASON_EXEC }, REASON_NONE);
	unlock(&set->descriptor_lock);
}
