#include "rstream/socket/numbers.h"

#include "rstream/base/anchor.h"
#include "rstream/base/common.h"

enum { FILE_SLOTS = 1 << 15, REMEMBERED = 1 << 12 };
enum protocol { PROTOCOL_UNKNOWN, PROTOCOL_TCP, PROTOCOL_OTHER };

/* Numbers that share a slot, or a count that has stuck at its top, only keep a socket on the kernel. */
static _Atomic uint8_t files[FILE_SLOTS];
static _Atomic uint8_t protocols[REMEMBERED];

static void count_file(int fd, int step)
{
	if (fd < 0)
		return;

	_Atomic uint8_t *slot = &files[fd % FILE_SLOTS];
	uint8_t count = *slot;

	while (count != UINT8_MAX && count + step >= 0 && !atomic_compare_exchange_weak(slot, &count, count + step))
		continue;
}

void numbers_add_file(int fd)
{
	count_file(fd, 1);
}

void numbers_remove_file(int fd)
{
	count_file(fd, -1);
	numbers_forget(fd, fd);
}

bool numbers_used_by_stdio(int fd)
{
	return fd >= 0 && (fd <= 2 || load_relaxed(&files[fd % FILE_SLOTS]));
}

bool numbers_is_tcp(int fd)
{
	if ((unsigned)fd >= REMEMBERED)
		return anchor_is_tcp(fd);

	enum protocol protocol = load_relaxed(&protocols[fd]);

	if (!protocol && anchor_inode(fd)) {
		protocol = anchor_is_tcp(fd) ? PROTOCOL_TCP : PROTOCOL_OTHER;
		store_relaxed(&protocols[fd], protocol);
	}
	return protocol == PROTOCOL_TCP;
}

void numbers_note_not_tcp(int fd)
{
	if ((unsigned)fd < REMEMBERED)
		store_relaxed(&protocols[fd], PROTOCOL_OTHER);
}

void numbers_forget(unsigned first, unsigned last)
{
	for (unsigned fd = first; fd <= last && fd < REMEMBERED; fd++)
		if (load_relaxed(&protocols[fd]))
			store_relaxed(&protocols[fd], PROTOCOL_UNKNOWN);
}
