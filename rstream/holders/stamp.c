#include "rstream/holders/stamp.h"

#include <sys/stat.h>

#include "rstream/base/sys.h"

/* A stamp's value is in the seconds, and this and its kind are in the nanoseconds. */
enum { MAGIC = 0x2fab5000 };

static const struct timespec BLANK, UNCHANGED = { .tv_nsec = UTIME_OMIT };

static struct timespec encode(enum stamp_kind kind, uint64_t value)
{
	return (struct timespec){ (time_t)value, MAGIC + kind };
}

static bool set_times(int fd, struct timespec accessed, struct timespec modified)
{
	struct timespec times[] = { accessed, modified };

	return sys(utimensat, fd, NULL, times, 0) == 0;
}

bool stamp_lent(int fd, int ledger)
{
	return set_times(fd, encode(STAMP_LENT, ledger), UNCHANGED);
}

bool stamp_sent(int fd, uint32_t receiver, bool connector)
{
	return set_times(fd, encode(STAMP_SENT, 2 * (uint64_t)receiver + connector), BLANK);
}

bool stamp_released(int fd, uint32_t receiver)
{
	return set_times(fd, UNCHANGED, encode(STAMP_RELEASED, receiver));
}

bool stamp_erase(int fd)
{
	return set_times(fd, BLANK, UNCHANGED);
}

bool stamp_read(int fd, enum stamp_kind kind, uint64_t *value)
{
	struct stat status;

	if (sys(fstat, fd, &status))
		return false;

	struct timespec time = kind == STAMP_RELEASED ? status.st_mtim : status.st_atim;

	*value = time.tv_sec;
	return time.tv_nsec == MAGIC + kind;
}
