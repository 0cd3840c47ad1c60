/* What glibc has and musl lacks. Each stand-in does what the library needs of it, and no more. */
#pragma once

#include <pthread.h>
#include <sys/uio.h>

#ifdef __GLIBC__

static inline void register_robust_list(void)
{
}

#else

/* Only for their types: nothing links to them. */
ssize_t preadv2(int fd, const struct iovec *pieces, int count, off_t offset, int flags);
ssize_t pwritev2(int fd, const struct iovec *pieces, int count, off_t offset, int flags);

#ifndef RWF_NOWAIT
#define RWF_NOWAIT 8
#endif

/* musl's loader ignores the versions of symbols. */
#define dlvsym(handle, name, version) dlsym(handle, name)
#define __GLIBC_PREREQ(major, minor) 0

/* glibc tells the kernel of a thread's list of robust mutexes at its start, and musl at the first shared one. */
static inline void register_robust_list(void)
{
	pthread_mutexattr_t attributes;
	pthread_mutex_t mutex;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	if (pthread_mutex_init(&mutex, &attributes) == 0 && pthread_mutex_trylock(&mutex) == 0)
		pthread_mutex_unlock(&mutex);
}

#endif
