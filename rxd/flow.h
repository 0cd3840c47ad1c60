/*
 * The reliability core: one byte stream each way over datagrams that may be lost, repeated, reordered or late.
 * It does no I/O and reads no clock. After any call, the owner sends what flow_output gives and looks at flow_deadline.
 */
#pragma once

#include "rxd/receiver.h"
#include "rxd/sender.h"

struct flow_options {
	struct rxd_greeting greeting; /* this end's identifier, name and limits */
	size_t capacity;
	unsigned retries;
	struct heap *heap;
};

enum flow_state {
	FLOW_CALLING,
	FLOW_ANSWERING, /* it opens when the peer uses our identifier, which a replayed hello cannot */
	FLOW_OPEN,
	FLOW_FAILED,
};

struct flow {
	enum flow_state state;
	int error; /* negative */
	struct rxd_greeting local;
	uint64_t peer_identifier;
	struct sender sender;
	struct receiver receiver;
	uint32_t stamp, peer_stamp;
	bool greeting_due, ack_due, probe_due;
	unsigned unacknowledged_packets;
	size_t unacknowledged_bytes, announced_room;
	uint64_t ack_deadline, greeted_at;
	uint64_t timer_base; /* of the retransmission or probe timer */
	unsigned retries, timeouts, probes;
	bool blocked; /* the last write was cut short */
	bool expecting; /* set by the owner: probe a silent peer even with nothing to send */
};

enum { FLOW_SCRATCH_SIZE = PACKET_HEADER_SIZE + BITMAP_LIMIT };

void flow_call(struct flow *flow, const struct flow_options *options, uint64_t now);
void flow_answer(struct flow *flow, const struct flow_options *options, const struct packet *hello,
		 const struct rxd_greeting *greeting, uint64_t now);
void flow_destroy(struct flow *flow);
void flow_fail(struct flow *flow, int error);
/* For a path that turns out narrower. Segments that exist already keep their size. */
void flow_narrow(struct flow *flow, size_t packet_size);

/* Takes at most `limit` packets' worth, and only what may be sent at once. Returns whether it could take more. */
bool flow_write(struct flow *flow, struct unsent *unsent, unsigned limit, uint64_t now);
/* Ends the outgoing stream. The peer has all of it when the sender is idle. */
void flow_finish(struct flow *flow, uint64_t now);
/* Returns true if the caller, having said that it is `reading`, is to take the packet's body, ahead of flow_read. */
bool flow_input(struct flow *flow, const struct packet *packet, bool reading, uint64_t now);
/* The next segment of the incoming stream, which the caller destroys; or NULL. */
struct segment *flow_read(struct flow *flow);
/* The packets stay valid until the next call on the flow. If it gives `limit` of them, there may be more. */
unsigned flow_output(struct flow *flow, struct iovec *packets, unsigned limit, uint8_t scratch[FLOW_SCRATCH_SIZE],
		     uint64_t now);
uint64_t flow_deadline(const struct flow *flow);
/* May be called early. */
void flow_expire(struct flow *flow, uint64_t now);

/* Whether the incoming stream has ended in order, and all of it has been read. */
static inline bool flow_drained(const struct flow *flow)
{
	return flow->receiver.finished && list_empty(&flow->receiver.ready);
}
