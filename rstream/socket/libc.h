/* The next definition, after ours, of each libc call that the engine stands in for. */
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "rstream/base/common.h"
#include "rstream/base/newer_linux.h"

/* Each use leaves a slot in one section, so that libc_resolve_all finds them with no list to keep. */
struct libc_slot {
	const char *name;
	void *_Atomic function;
};

#define REAL_AS(type, symbol)                                                                                          \
	({                                                                                                             \
		static struct libc_slot slot __attribute__((section("libc_slots"), aligned(16))) = { symbol, NULL };   \
		(type *)(load_relaxed(&slot.function) ?: libc_resolve(&slot));                                         \
	})
#define REAL(name) REAL_AS(typeof(name), #name)

/* Set by the preload, which makes dlsym lead back to itself: libc's own function of that name, or NULL to ask dlsym. */
extern void *(*libc_find_original)(const char *name);
/* Its answer where dlsym would fail, which is slow. */
#define LIBC_LACKS_IT ((void *)-1)

void *libc_resolve(struct libc_slot *slot);
/* For a function of another library, which the program may have loaded privately. */
void *libc_resolve_in(const char *library, const char *name);
/* dlsym is not safe in a signal handler or a vfork child, so the constructor looks everything up. */
void libc_resolve_all(void);

/* A negative errno as libc gives it. */
long libc_result(long result);
