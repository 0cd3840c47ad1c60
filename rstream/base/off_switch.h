/*
 * The switch of `fabsock off`: a process is off while its soft RLIMIT_LOCKS is one below the hard one. Linux has long
 * ignored that limit. Yet it keeps it for each process at no cost, hands it down through fork and exec, and lets only
 * the process's own user and root change it, from any namespace.
 */
#pragma once

#include <fcntl.h>
#include <sys/resource.h>

#include "rstream/base/settings.h"
#include "rstream/base/sys.h"

/* While it exists, each program switches itself off as it starts. */
#define OFF_FILE HOST_FOLDER "/off"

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

/* For a process, or 0 for this one. Returns 0 or a negative errno: -ERANGE if a hard limit of 0 leaves no room. */
static inline int off_switch_set(pid_t pid, bool off)
{
	struct rlimit locks = { 0 };
	int error = sys(prlimit64, pid, RLIMIT_LOCKS, NULL, &locks);

	if (error || off == off_switch_shows_off(&locks))
		return error;
	if (!locks.rlim_max)
		return -ERANGE;
	locks.rlim_cur = locks.rlim_max - off;
	return sys(prlimit64, pid, RLIMIT_LOCKS, &locks, NULL);
}

static inline bool off_switch_persists(void)
{
	return sys(faccessat, AT_FDCWD, OFF_FILE, F_OK) == 0;
}
