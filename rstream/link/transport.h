/* Making a link on any transport. Service thread only, except where a comment says otherwise. */
#pragma once

#include "rstream/base/settings.h"
#include "rstream/link/link.h"
#include "rstream/link/trunk/trunk.h"
#include "rstream/protocol/message.h"

/* Open links that move only while a thread drives them. */
extern _Atomic unsigned transport_driven_links;

/* What the two ends know it by. */
uint32_t transport_code(const struct transport *transport);
bool transport_can_leave_host(const struct transport *transport);
/* Any thread: whether the settings allow one that can. */
bool transport_any_can_leave_host(void);
/* Whether its links need driving, and it must be prepared first (rstream/wait/progress.h). */
bool transport_is_driven(const struct transport *transport);

/*
 * The end that connected makes a link and fills in its part of the offer. *fd is then a hidden descriptor that must go
 * with the offer, or negative. The other end takes the offer. Both return NULL and why when they fail.
 */
struct link *transport_offer(const struct link_spec *request, struct message *offer, int *fd, enum reason *why);
struct link *transport_accept(const struct link_spec *request, const struct message *offer, int fd, enum reason *why);
/* Any thread. */
void transport_close(struct link *link);
/* In a fork child. */
void transport_forget(void);

/* Whether links, or what they ride on, still need the service thread. */
static inline bool transport_is_in_use(void)
{
	return all_trunks.count;
}

/* Any thread: how many frames writes have left for transport_send_all, which a stream's lock does not hinder. */
static inline unsigned transport_unsent(void)
{
	return all_trunks.unsent_frames;
}

static inline void transport_send_all(void)
{
	trunk_send_all();
}
