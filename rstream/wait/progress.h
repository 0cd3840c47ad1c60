/*
 * Who drives the fabric. The program's calls do while they come, and one that sleeps watches the fabric's descriptor
 * itself, which saves a wake-up. The service thread then only looks in now and again; it takes over when the calls stop
 * or a second caller sleeps. No lock is held in these, but a stream's may be where links are counted, the watch is
 * claimed or the doorbell is used.
 */
#pragma once

#include <poll.h>

#include "rstream/base/lock.h"
#include "rstream/link/transport.h"

/* Held across fork, so that no child finds libfabric half loaded. */
extern struct lock progress_loading;

enum reason progress_prepare(const struct transport *transport, const struct tuple *anchor);
/* After that, for a link that will need a new trunk. */
void progress_prepare_trunk(const struct transport *transport, const struct tuple *anchor, bool listens);
void progress_link_opened(void);

void progress_drive(void);
/* Wakes all who sleep on a private futex, whose memory stays valid for good. */
void progress_wake(_Atomic uint32_t *futex);
/* Whether a thread sleeps on the fabric, and will drive it. */
bool progress_is_watched(void);

/* Who serves the fabric while a thread sleeps. */
enum progress_duty { PROGRESS_NOBODY, PROGRESS_SERVICE, PROGRESS_WATCHER, PROGRESS_WATCHER_WITH_DOORBELL };

/* Before a sleep: makes the caller the PROGRESS_WATCHER if it can. That one polls *fabric too.
 */
bool progress_claim_watch(struct pollfd *fabric);
/* Before any other sleep. */
enum progress_duty progress_before_sleep(void);
/* Gives the watcher a descriptor that progress_ring makes readable. It is for a thread that has none to be woken by. */
enum progress_duty progress_lend_doorbell(struct pollfd *doorbell);
void progress_ring(void);
/* With no lock held, as the watcher drives the fabric here. */
void progress_after_sleep(enum progress_duty duty);

/* The process exits with links open. */
void progress_halt(void);
void progress_shut_down(void);
void progress_forget(void);

static inline void progress_run(void)
{
	if (unlikely(load_relaxed(&transport_driven_links)))
		progress_drive();
}
