/*
 * The order of events. The kernel lists descriptors as they become ready, so a server meets requests in the order in
 * which they were written. We find ready watches in any order, and sort them by when they became so.
 */
#pragma once

#include <sys/epoll.h>

#include "rstream/link/ticks.h"

struct watch;

/* Linked by `next_hot`. */
struct watch_list {
	struct watch *first, **end;
};

/* In ticks, or 0: the first of these since the watch was last reported or found quiet. Under its socket's lock. */
struct watch_times {
	uint64_t touched; /* a report that leaves it ready, epoll_ctl, or news from the stream */
	uint64_t delivered; /* bytes from a trunk */
};

/* Where the kernel's events lie among those of one wait. */
struct kernel_events {
	int at, count;
	int early; /* so many came before any stream rang */
	int followed_at; /* the streams' events from here on were written after something on the kernel */
};

/* These three need the lock of the watch's socket, which is engaged. */
void order_note_news(struct watch *watch);
/* At epoll_ctl, when only the watch's events have been changed yet. */
void order_note_control(struct watch *watch);
/* Sets `ready_at` and `kernel_write` of a watch that has these events. */
void order_date(struct watch *watch, unsigned ready);

/* By `ready_at`; equal ones keep their order. */
void order_sort(struct watch_list *list);
/* Moves the kernel's events to their place among the streams'. */
void order_merge(struct epoll_event *events, int count, const struct kernel_events *kernel);
