/*
 * What a key does not prove of a stream: that a peer on another host holds this very connection.
 * Each end shows the other one half of the SYN's sequence number, and keeps the half that it is to be shown. So nothing
 * that a holder of the key is told helps it to claim a stream. No I/O.
 */
#pragma once

#include "rstream/base/reason.h"
#include "rstream/peer/meet/packet.h"
#include "rstream/protocol/message.h"

/* Zeroed, it is ready for use. It lasts as long as the connection. */
struct vetting {
	bool connector;
	bool knows; /* `sequence` */
	bool demands; /* a peer that cannot show its half is not believed */
	uint8_t wrong_guesses;
	uint32_t sequence;
};

/* `marks` is NULL while they are unknown. */
void vetting_learn(struct vetting *vetting, bool connector, const struct syn_marks *marks, bool peer_can_know);
/* For a message's `flags`. */
uint32_t vetting_flags(const struct vetting *vetting);
/* REASON_NONE; REASON_NO_PROOF, which a later message may mend; or REASON_PROXY. */
enum reason vetting_judge(struct vetting *vetting, uint32_t peers_flags);
