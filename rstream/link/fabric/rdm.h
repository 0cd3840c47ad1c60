/*
 * Numbered messages to one peer on an FI_EP_RDM endpoint (docs/formats/rdm.md). It asks the provider for no order, no
 * RMA, no CQ data and no sender's address. Each peer has an endpoint of its own, because only closing one is sure to
 * end the sends to a process that has died.
 */
#pragma once

#include "rstream/link/fabric/domain.h"
#include "rstream/protocol/card.h"
#include "rstream/protocol/greeting.h"

enum { RDM_SLOTS = 32, RDM_SLOT_SIZE = 8 << 10, RDM_SMALLEST_SLOT = 1 << 10 };

struct rdm_terms {
	struct fid_cq *cq;
	uint32_t sends, receives;
	uint16_t port; /* where the provider has IP addresses; 0 for any */
	const uint8_t *own_proof, *peer_proof; /* these must outlast it */
};

struct rdm_message {
	uint32_t word;
	const uint8_t *bytes;
	size_t length;
};

struct rdm;

int rdm_open(struct rdm **rdm, struct domain *domain, const struct rdm_terms *terms);
/* Its queue must not be read afterwards. */
void rdm_close(struct rdm *rdm);
/* Fills in all but the window. */
void rdm_write_card(const struct rdm *rdm, struct card *card);
/* Once. An IP address gives only its port, and `host` the rest. -ENETUNREACH if the peer is on another fabric. */
int rdm_meet(struct rdm *rdm, const struct card *card, const union address *host);

/* The most bytes in a message; 0 until it has met the peer. */
size_t rdm_longest(const struct rdm *rdm);
/* Copies the bytes. -FI_EAGAIN if there is no room now. */
int rdm_send(struct rdm *rdm, const struct rdm_message *message);
/* Takes a completion, with its positive error or 0. An error that it returns ends the link. */
int rdm_complete(struct rdm *rdm, void *context, size_t length, int error);
/* The next message in the peer's order, if it has come. It is valid until rdm_post_receives. */
bool rdm_take(struct rdm *rdm, struct rdm_message *message);
/* -FI_EAGAIN if that must be tried again. */
int rdm_post_receives(struct rdm *rdm);
