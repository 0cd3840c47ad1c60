/*
 * One end of the rstream protocol on an FI_EP_MSG endpoint, or in the messages of rdm.h. endpoint.c makes and ends
 * connections; endpoint_io.c moves the data, and neither allocates nor frees.
 */
#pragma once

#include "rstream/link/fabric/domain.h"
#include "rstream/link/fabric/rdm.h"
#include "rstream/link/link.h"
#include "rstream/protocol/greeting.h"
#include "rstream/protocol/window.h"
#include "util/provider_controls.h"

struct receive {
	struct fi_context2 context;
	struct endpoint *endpoint;
};

struct endpoint {
	struct domain *domain;
	struct queue *queue;
	/*
	 * NULL until it connects or accepts. They are the same, unless own.one_way: a socket that is closed with unread
	 * bytes drops its send queue, so nothing may come back on a connection that is to outlive its process.
	 */
	struct fid_ep *in, *out;
	struct fid_ep *resolved; /* from endpoint_resolve, until it connects */
	struct rdm *rdm; /* in their place, on a connectionless domain; NULL, like `queue`, until it has a name */
	unsigned connections; /* that are up */
	struct link_proofs proofs;
	struct rings *rings;
	struct window window;
	struct greeting own, peer;
	struct queue_limits limits;
	bool accepted;
	_Atomic bool cannot_send; /* `out` alone has ended; `in` may have more to give */
	bool ended_in_order; /* the peer has died, and all that it had sent has come; final before the state is */
	bool more; /* what is posted now need not be pushed */
	bool wants_room; /* it counts as changed at each progress */

	/*
	 * For use without the domain's lock. The ring's bytes are there before `received` is stored, and the offsets
	 * are final before a state that ends the link is; so load the state first, and all with acquire.
	 */
	_Atomic enum link_state state;
	_Atomic uint64_t acked, received, credited;
	_Atomic uint64_t consumed; /* stored by the reader */
	int error; /* negative, once it is down */

	uint32_t words_sent;
	uint32_t trailer; /* the word of a write whose send has yet to follow, or 0 */
	bool is_changed, is_refused;
	TAILQ_ENTRY(endpoint) in_domain, in_changed, in_refused;
	struct receive receives[WINDOW_MOST_RECEIVES];
};

/* Gets the rings; the caller may then set the proofs, and call endpoint_serve_trunk. */
int endpoint_open(struct endpoint *endpoint, struct domain *domain, uint32_t window, struct queue_limits limits);
/* Takes what its provider has for a trunk: writes without credits, and a connection for each direction. */
void endpoint_serve_trunk(struct endpoint *endpoint);
/*
 * Optional, before endpoint_connect: the part that may wait for the network, which on verbs takes up to 2 s. It is a
 * control call that touches no other endpoint, so other threads may move data on the domain meanwhile.
 */
int endpoint_resolve(struct endpoint *endpoint, const union address *peer);
int endpoint_connect(struct endpoint *endpoint, const union address *peer);
/* Whether it lacks the connection that this greeting is for, and the greeting has the proof for that. */
bool endpoint_awaits(const struct endpoint *endpoint, const struct greeting *peer);
/* Accepts the request, or else rejects it and fails the endpoint. */
int endpoint_accept(struct endpoint *endpoint, struct fi_info *request, const struct greeting *peer);
/* On a connectionless domain, the accepting end takes a name first. Each end then meets the other's card, once. */
int endpoint_take_name(struct endpoint *endpoint, uint16_t first_port, uint16_t last_port);
int endpoint_meet_card(struct endpoint *endpoint, const struct card *card, const union address *host);
/* Applies any event but DOMAIN_REQUEST to the endpoint that it names. */
void endpoint_dispatch(struct domain *domain, const struct domain_event *event);
void endpoint_close(struct endpoint *endpoint);

/* Sends what is due of the bytes up to window.written and of the credits up to `consumed`. */
void transfer_flush(struct endpoint *endpoint);
/* What `out` takes at once. False if it will never take anything again. */
bool transfer_measure_room(struct endpoint *endpoint, struct kernel_room *room);
void transfer_watch_room(struct endpoint *endpoint, bool wanted);
/* Reaps completions and sends what waited for them. Returns whether anything happened. */
bool transfer_progress(struct domain *domain);
/* Empties a completion queue, so that nothing in it is older than this call. */
void transfer_drain(struct domain *domain, struct queue *queue);
int transfer_post_receives(struct endpoint *endpoint);
/* On a connectionless domain: takes the messages whose turn has come. The first brings the link up. */
void transfer_take_messages(struct endpoint *endpoint);
/* Moves to a later state, and puts the endpoint on the domain's `changed` list. -EPROTO means LINK_CORRUPT. */
void transfer_start(struct endpoint *endpoint);
void transfer_stop(struct endpoint *endpoint, int error);
/* Takes the next endpoint off the `changed` list, or returns NULL. */
struct endpoint *transfer_next_changed(struct domain *domain);
/* Stops it, and takes it off the `changed` list for good. */
void transfer_abandon(struct endpoint *endpoint);
