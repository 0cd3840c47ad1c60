/*
 * A trunk is one link on a fabric, the carrier, on which all the streams between two processes ride as frames
 * (rstream/protocol/frame.h). Each stream has a link of its own on top, with its own credit and with buffers in
 * ordinary memory that grow with its traffic. Service thread only, except where a comment says otherwise.
 */
#pragma once

#include "rstream/base/pool.h"
#include "rstream/link/link.h"
#include "rstream/link/trunk/keys.h"
#include "rstream/protocol/message.h"

/* The trunks to one peer. Zeroed, with `tell` set, it is ready for use. */
struct trunk_set {
	struct trunk *first;
	struct trunk_keying keying;
	void (*tell)(struct trunk_set *set, const struct message *message); /* over the control channel */
	/* For how long that channel has had no acknowledgement, if it awaits one; else 0. Not set on this host. */
	uint64_t (*silence)(struct trunk_set *set);
};

/* Those of the whole process. */
extern struct trunks {
	struct pool pool, link_pool;
	_Atomic unsigned count;
	_Atomic unsigned unsent_frames; /* that may wait in the kernel for trunk_send_all */
	struct trunk *_Atomic unsent;
} all_trunks;

/* Whether a further link on this transport is likely to find a trunk. */
bool trunk_exists(const struct trunk_set *set, const struct transport *transport);
/*
 * These make a stream's link, on a trunk that exists or else on a new one. Both return NULL and why when they fail.
 * The offer comes with the `trunk_shift` that a new one should have.
 */
struct link *trunk_offer(const struct link_spec *request, struct message *offer, enum reason *why);
struct link *trunk_accept(const struct link_spec *request, const struct message *offer, enum reason *why);
/* Takes a MESSAGE_TRUNK. */
void trunk_hear(struct trunk_set *set, const struct message *message);
/* The peer has gone. With no lock held: gives the streams what has come from it. A durable trunk goes on
 * until the rest has too. Each ends with its last link. */
void trunk_set_close(struct trunk_set *set);

/* Any thread, with a stream's lock or none: pushes the frames that writes have left in the kernel. */
void trunk_send_all(void);
/* In a fork child. */
void trunk_forget(void);
