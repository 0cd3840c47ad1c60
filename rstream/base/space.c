#include "rstream/base/space.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/sys.h"

enum { SHARE = 16, MEGABYTE = 1 << 20 };
enum { ADDRESSES, DATA, LIMITS };
/* The fields of /proc/self/statm. */
enum { STATM_SIZE = 0, STATM_DATA = 5, STATM_FIELDS };

static const uint64_t MEASURE_EVERY = 100 * MILLISECOND;

static const uint64_t estimates[SPACE_NEEDS][LIMITS] = {
	[SPACE_THREAD] = { MEGABYTE / 2, MEGABYTE / 2 },
	[SPACE_HEAP] = { 65UL * MEGABYTE, MEGABYTE },
	[SPACE_BUNDLED_PROVIDER] = { 2UL * MEGABYTE, 2UL * MEGABYTE },
	[SPACE_LIBFABRIC] = { 24UL * MEGABYTE, 10UL * MEGABYTE },
};

static struct space_account {
	_Atomic uint64_t share, taken;
	_Atomic uint64_t for_good; /* a part of `taken` */
} accounts[LIMITS];
static _Atomic uint64_t measured_until;
static _Atomic bool allowed[SPACE_NEEDS];

static bool read_statm(uint64_t pages[STATM_FIELDS])
{
	char text[160];

	lock(&hidden_lock);
	int fd = sys(openat, AT_FDCWD, "/proc/self/statm", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	long length = fd < 0 ? fd : sys(read, fd, text, sizeof text);

	if (fd >= 0)
		sys(close, fd);
	unlock(&hidden_lock);
	for (long at = 0, field = 0; at < length && field < STATM_FIELDS; at++) {
		if (text[at] == ' ')
			field++;
		else
			pages[field] = 10 * pages[field] + (text[at] - '0');
	}
	return pages[STATM_SIZE];
}

static uint64_t limit_on(int resource)
{
	struct rlimit limit;

	return sys(prlimit64, 0, resource, NULL, &limit) ? RLIM_INFINITY : limit.rlim_cur;
}

/* Without /proc, the program is taken to use seven eighths of its limit. */
static void measure(void)
{
	uint64_t now = clock_now();

	if (now < measured_until)
		return;

	const uint64_t limits[LIMITS] = { limit_on(RLIMIT_AS), limit_on(RLIMIT_DATA) };
	uint64_t pages[STATM_FIELDS] = { 0 };
	bool known = least(limits[ADDRESSES], limits[DATA]) != RLIM_INFINITY && read_statm(pages);

	for (int i = 0; i < LIMITS; i++) {
		uint64_t used = pages[i == DATA ? STATM_DATA : STATM_SIZE] * getpagesize();
		uint64_t programs = known ? used - least(used, accounts[i].taken) : limits[i] / 8 * 7;

		accounts[i].share = (limits[i] - least(limits[i], programs)) / SHARE;
	}
	measured_until = now + MEASURE_EVERY;
}

static bool take(const uint64_t sizes[LIMITS], bool for_good)
{
	bool fits = true;

	measure();
	for (int i = 0; i < LIMITS; i++) {
		uint64_t taken = atomic_fetch_add(&accounts[i].taken, sizes[i]) + sizes[i];

		fits &= taken <= accounts[i].share || !sizes[i];
	}
	for (int i = 0; i < LIMITS; i++) {
		if (!fits)
			accounts[i].taken -= sizes[i];
		else if (for_good)
			accounts[i].for_good += sizes[i];
	}
	return fits;
}

bool space_take(size_t size, enum space_kind kind)
{
	return take((uint64_t[LIMITS]){ size, kind == SPACE_PRIVATE ? size : 0 }, false);
}

void space_give(size_t size, enum space_kind kind)
{
	accounts[ADDRESSES].taken -= size;
	if (kind == SPACE_PRIVATE)
		accounts[DATA].taken -= size;
}

bool space_take_for_good(size_t size)
{
	return take((uint64_t[LIMITS]){ size, 0 }, true);
}

bool space_allow(enum space_need need)
{
	if (!allowed[need] && take(estimates[need], true))
		allowed[need] = true;
	return allowed[need];
}

bool space_has_room(size_t size)
{
	measure();
	return accounts[ADDRESSES].taken + size <= accounts[ADDRESSES].share;
}

bool space_has_private_room(size_t size)
{
	return space_has_room(size) && accounts[DATA].taken + size <= accounts[DATA].share;
}

bool space_is_exceeded(void)
{
	for (struct space_account *account = accounts; account < accounts + LIMITS; account++) {
		if (account->taken == account->for_good)
			continue;
		measure();
		if (account->taken / 2 > account->share)
			return true;
	}
	return false;
}

void space_note_new_limit(void)
{
	measured_until = 0;
}

void space_forget(void)
{
	for (int i = 0; i < LIMITS; i++)
		accounts[i].taken = accounts[i].for_good;
	measured_until = 0;
}
