/*
 * The carriers of trunks: links over libfabric FI_EP_MSG or FI_EP_RDM endpoints. Each domain has a lock
 * inside (port.h), which is taken after a stream's. Every caller is inside the guard (rstream/base/guard.h).
 */
#pragma once

#include "rstream/base/settings.h"
#include "rstream/link/link.h"
#include "rstream/protocol/card.h"
#include "rstream/protocol/greeting.h"
#include "util/provider_controls.h"

/*
 * Service thread only, with no lock held: loads libfabric and opens the transport for the anchor's local address, if
 * that has not been done. It may take most of a second, and does not hold up other threads' links meanwhile.
 */
enum reason fabric_prepare(const struct transport *transport, const struct tuple *anchor);
/*
 * Service thread only, with no lock held, after fabric_prepare: gives the next link a domain and a lock of its own, if
 * the first is in use and another can be had. Otherwise that link shares the first.
 */
void fabric_prepare_apart(const struct transport *transport, const struct tuple *anchor, bool listens);

/* What a link's rings are for. */
enum fabric_rings {
	RINGS_PLAIN,
	RINGS_LOCKED, /* they count against RLIMIT_MEMLOCK */
	RINGS_BEHIND_SLOTS, /* RDM: its slots limit the bytes under way, so larger rings gain nothing */
};

/* Service thread only; the first after fabric_prepare. */
enum fabric_rings fabric_rings_of(const struct transport *transport, const struct tuple *anchor);
/* Any thread: the size of all the rings in locked memory. */
uint64_t fabric_locked_memory(void);

/*
 * Service thread only, after fabric_prepare. Returns a link that is LINK_CONNECTING, or NULL and why. If it is
 * `durable`, publish gives its bytes to the kernel, where they wait for fabric_push. Otherwise it sends them.
 */
struct link *fabric_open(const struct link_spec *request, const struct link_proofs *proofs, enum reason *why);
/* Service thread only. One end calls each, once. Only the anchor's peer is let in, or connected to. */
enum reason fabric_listen(struct link *link, uint16_t *port);
enum reason fabric_connect(struct link *link, uint16_t port);
/*
 * Service thread only. A fabric without connections listens at port 0, and has a card; on others it is left alone. In
 * place of fabric_connect, the other end meets that card, and then has one for the listener to meet. Each meets once.
 */
void fabric_write_card(struct link *link, struct card *card);
enum reason fabric_meet(struct link *link, const struct card *card);

/* These four are for any thread, one at a time. */
void fabric_push(struct link *link);
/* What publish can hand on at once, apart from the window. False if the link will never send again. */
bool fabric_room(struct link *link, struct kernel_room *room);
/* No lock: its outgoing connection has ended. It stays up while a dead peer's last frames may still come. */
bool fabric_cannot_send(struct link *link);
/* While this is wanted, the owner is told of a change at each progress, and at least every millisecond. */
void fabric_watch_room(struct link *link, bool wanted);
/* The peer's link will not be `durable` once it is down, even if this process dies. */
void fabric_revoke_durability(struct link *link);

/*
 * Any thread, with no lock held: reaps completions and sends what waited for credits. Then, with no lock held, it
 * tells the owner of each link whose offsets or state a refresh would move. With
 * `connections` it also serves the event queues, which only the service thread does. Returns whether anything happened.
 */
bool fabric_progress(bool connections);

/* Service thread only, with no lock held: takes all that has arrived for the link, for its next refresh to show. */
void fabric_drain(struct link *link);

/* If set, any thread calls it inside a port, for work that no provider knows of and the service thread must do. */
extern void (*fabric_call_service)(void);

/* A descriptor that is readable when fabric_progress has work, provided that fabric_may_sleep said so; or -1. */
int fabric_wait_fd(void);
/*
 * Any thread, with no lock held. Returns 0 when fabric_progress must run again at once, NEVER when the descriptor will
 * tell, and else the nanoseconds after which it must run anyway.
 */
uint64_t fabric_may_sleep(void);

/* Service thread only, with no link left: closes every libfabric object, descriptor and thread. */
void fabric_shut_down(void);
/* Any thread, as the process exits with links open: libfabric, whose destructors are next, is not called again. */
void fabric_halt(void);
/* With nothing open, for good: runs the destructors of libfabric and the libraries under it now, and not at exit. */
void fabric_unload(void);
/* In a fork child: forgets everything without touching it. The caller closes the hidden descriptors. */
void fabric_forget(void);
