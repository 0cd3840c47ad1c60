/*
 * Who drives the fabric. The program's calls do while they come, and one that sleeps watches the fabric's descriptor
 * itself, which saves a wake-up. The service thread then only looks in now and again; it takes over when the calls stop
 * or a second caller sleeps. No lock is held in these, but a stream's may be where links are counted, the watch is
 * claimed or the bell is used.
 */
#pragma once

#include <poll.h>

#include "rstream/base/settings.h"

extern _Atomic unsigned pump_links;
/* Held across fork, so that no child finds libfabric half loaded. */
extern struct lock pump_loading;

enum reason pump_prepare(const struct transport *transport, const struct tuple *anchor);
void pump_link_opened(void);
void pump_link_closed(void);

void pump_drive(void);

/* Who serves the fabric while a thread sleeps. */
enum pump_duty { PUMP_NOBODY, PUMP_SERVICE, PUMP_WATCHER, PUMP_WATCHER_WITH_BELL };

/* Before a sleep: makes the caller the PUMP_WATCHER if it can. That one polls *fabric too, and drives afterwards. */
bool pump_claim_watch(struct pollfd *fabric);
/* Before any other sleep. */
enum pump_duty pump_before_sleep(void);
/* Gives the watcher a descriptor that pump_ring makes readable. It is for a thread that has none to be woken by. */
enum pump_duty pump_lend_bell(struct pollfd *bell);
void pump_ring(void);
void pump_after_sleep(enum pump_duty duty);

/* The process exits with links open. */
void pump_halt(void);
void pump_shut_down(void);
void pump_forget(void);

static inline void pump_run(void)
{
	if (unlikely(load_relaxed(&pump_links)))
		pump_drive();
}
