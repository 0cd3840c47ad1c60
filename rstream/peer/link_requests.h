/*
 * A table that two processes on one host share, in which the end that connected asks for a link and the end that
 * accepted answers with a pooled one (pooled_links.h). No message is sent, and no thread woken. docs/formats/shm.md has
 * the layout. An entry proves nothing: each end checks that the other holds the socket (proof.h).
 */
#pragma once

#include "rstream/base/common.h"

struct peer;
struct proof_entry;

enum { REQUEST_ENTRIES = 2048, REQUEST_PEERS = 64 };

/*
 * The top half of an entry, above the ports. A link request is posted as UNPROVEN, may be CHALLENGED by the peer, and
 * is OPEN once its socket is shown. From REQUEST_ANSWERED on it counts the number of a pooled link.
 */
enum { REQUEST_OPEN = 1, REQUEST_UNPROVEN, REQUEST_CHALLENGED, REQUEST_REVOKED, REQUEST_ANSWERED };

/* The requests of one side. Only that side fills or clears an entry. */
struct request_list {
	_Alignas(128) _Atomic uint32_t count;
	_Atomic uint32_t is_full; /* that side can map no more pooled links */
	_Alignas(128) _Atomic uint64_t entries[REQUEST_ENTRIES];
};

struct request_table {
	struct request_list lists[2];
};

/* The peers that have a table, as bits. A table that has gone can still be loaded from, and shows zeros. */
extern _Atomic uint64_t request_peers;

static inline uint32_t request_ports(uint16_t connecting, uint16_t accepting)
{
	return (uint32_t)accepting << 16 | connecting;
}

/* Whether the settings leave it to us when a stream moves, and prefer shared memory. */
bool requests_are_allowed(void);

/* Service thread only. A table that cannot be had is done without. */
void requests_create(struct peer *peer);
void requests_take(struct peer *peer, int fd);
/* With the peer's lock. */
void requests_close(struct peer *peer);

/* The end that connected. Posts the request with those of `peers` that have room, and returns them. */
uint64_t requests_post(uint64_t peers, uint32_t ports);
/* No lock: those of `peers` that have reacted to the request. */
uint64_t requests_settled(uint64_t peers, uint32_t ports);
/* No lock. */
bool requests_is_challenged(unsigned index, uint32_t ports);
/* Shows the socket to that peer, and opens the request. */
void requests_prove(unsigned index, uint32_t ports, struct proof_entry *shown, int socket);
/* Clears the request at one peer. If it had an answer, returns the peer with a hold; we must then return the link. */
struct peer *requests_clear(unsigned index, uint32_t ports, uint32_t *pooled);

/* The end that accepted. No lock: whether any peer asks for anything, and one that asks for this, or -1. */
bool requests_are_waiting(void);
int requests_find(uint32_t ports);
/* The peer with a hold, or NULL. */
struct peer *requests_hold_peer(unsigned index);
/* Asks for the proof of a link request. False unless that is in this state. */
bool requests_challenge(struct peer *peer, uint32_t ports, uint32_t state);
/* These two with the peer's lock. They are false when the peer was first to clear the entry. */
bool requests_answer(struct peer *peer, uint32_t ports, uint32_t pooled);
bool requests_revoke(struct peer *peer, uint32_t ports, uint32_t pooled);
