/*
 * Who drives the fabric. The program's calls do while they come; the service thread then only looks in now and again,
 * and takes over when they stop or a caller sleeps. No lock is held in any of these but the two that count links.
 */
#pragma once

#include "rstream/base/settings.h"

extern _Atomic unsigned pump_links;
/* Held across fork, so that no child finds libfabric half loaded. */
extern struct lock pump_loading;

enum reason pump_prepare(const struct transport *transport, const struct tuple *anchor);
void pump_link_opened(void);
void pump_link_closed(void);

void pump_drive(void);
/* Around a sleep. The first returns what the second takes. */
bool pump_before_sleep(void);
void pump_after_sleep(bool counted);

void pump_shut_down(void);
void pump_forget(void);

static inline void pump_run(void)
{
	if (unlikely(load_relaxed(&pump_links)))
		pump_drive();
}
