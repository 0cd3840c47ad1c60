/*
 * The switch of `fabsock off`: a process is off while its soft RLIMIT_LOCKS is one below the hard one. Linux has long
 * ignored that limit. Yet it keeps it for each process at no cost, hands it down through fork and exec, and lets only
 * the process's own user and root change it, from any namespace.
 */
#pragma once

#include <sys/resource.h>

#include "rstream/base/common.h"
#include "rstream/base/sys.h"

/* Sent to the socket of a process's service thread, it has that look at the switch and bring its rows up to date. */
enum { OPERATOR_CALL = 'o' };

static inline bool off_switch_shows_off(const struct rlimit *locks)
{
	return locks->rlim_max && locks->rlim_cur == locks->rlim_max - 1;
}

static inline bool off_switch_is_off(void)
{
	struct rlimit locks = { 0 };

	sys(prlimit64, 0, RLIMIT_LOCKS, NULL, &locks);
	return off_switch_shows_off(&locks);
}
