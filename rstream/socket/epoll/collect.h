/* Fills a wait's array with what is ready now, from the detached watches and from the kernel. Nothing here sleeps. */
#pragma once

#include "rstream/socket/epoll/set.h"

struct wait {
	struct set *set;
	int fd;
	struct epoll_event *events;
	int capacity, count;
	uint64_t deadline;
	const sigset_t *mask;
	unsigned hot_seen;
	bool owes_look; /* at the kernel's events, unless a sleep brings them */
	bool restless; /* a watch that could not be armed is ready */
	struct watch_list reported; /* kept from the hot ones until the end, so that none is reported twice */
	struct kernel_events kernel;
};

static inline bool event_is_ours(const struct epoll_event *event)
{
	return (event->data.u64 & SET_TAG_MASK) == SET_TAG;
}

/* Removes our own descriptors' events, and returns how many are left. With the harvest's lock, or no set. */
int collect_drop_own_events(struct set *set, struct epoll_event *events, int count);
/* Keeps the events that the kernel has put at the array's end. After a sleep, what woke us came first. */
void collect_take_from_kernel(struct wait *wait, int found, bool slept);
long collect_kernel(struct wait *wait, uint64_t now);
void collect_leftovers(struct wait *wait);
void collect_streams(struct wait *wait, bool cool_all);
long collect_both(struct wait *wait, uint64_t now);
