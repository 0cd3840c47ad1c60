/*
 * An epoll set that is itself waited for: by poll or select, or as a member of another set. The outer waiter counts as
 * one of the set's sleepers, so the doorbells make the set ready in the kernel. Whatever the kernel then says is
 * checked, as a doorbell is no event. All of this runs inside the guard, with no lock.
 */
#pragma once

#include <sys/epoll.h>

#include "rstream/base/common.h"

enum { NEST_MOST_INNER = 8 };

struct set;

/* A set's part. It is either an outer one or an inner one. */
struct nest {
	_Atomic unsigned count;
	_Atomic int inner[NEST_MOST_INNER]; /* descriptors plus one; any may be stale */
	struct set *_Atomic outer;
	_Atomic uint64_t data; /* of its registration there */
};

/* One outer waiter's stay. */
struct nest_visit {
	struct set *set; /* NULL if the kernel knows all about it */
	bool ready; /* by a stream on a link */
};

struct nest_visit nest_enter(int fd);
void nest_leave(struct nest_visit visit);
/* Whether the program has an event in a set that the kernel has called ready. */
bool nest_confirm(int fd);

/* Before an epoll_ctl whose target is a set. */
void nest_control(int fd, int operation, int target, const struct epoll_event *event);
/* Around a wait on an outer set. The second takes false events out of its result; -EAGAIN if none is left. */
void nest_before_wait(struct set *outer, struct nest_visit visits[NEST_MOST_INNER]);
long nest_after_wait(struct set *outer, const struct nest_visit *visits, struct epoll_event *events, long count);
