#include "rxd/flow.h"

#include <errno.h>

enum {
	ACK_EVERY_PACKETS = 16,
	ACK_EVERY_BYTES = 32768,
	COLLAPSE_AFTER = 3, /* timeouts; the first ones usually mean a lost tail or a busy peer */
};

#define PROBE_INTERVAL_LIMIT SECOND
#define ANSWER_PATIENCE (30 * SECOND)

/* Both counters start from the identifier, so that wrapping is an everyday event. */
static void init(struct flow *flow, const struct flow_options *options, enum flow_state state, uint64_t now)
{
	size_t least = 2 * packet_cost(options->greeting.packet_size);

	*flow = (struct flow){ .state = state,
			       .local = options->greeting,
			       .stamp = options->greeting.identifier >> 32,
			       .greeting_due = true,
			       .ack_deadline = NO_DEADLINE,
			       .timer_base = now,
			       .retries = options->retries };
	sender_init(&flow->sender, options->heap, (uint32_t)options->greeting.identifier);
	receiver_init(&flow->receiver, options->heap, larger(options->capacity, least));
}

/* The window is no larger than one packet's bitmap can describe. */
static void agree(struct flow *flow, const struct packet *packet, const struct rxd_greeting *peer)
{
	struct sender *sender = &flow->sender;
	size_t packet_size = smaller(flow->local.packet_size, peer->packet_size);

	sender->body_size = packet_size - PACKET_HEADER_SIZE;
	sender->window = smaller(smaller(flow->local.window, peer->window), sender->body_size * 8);
	sender->peer_room = sender->peer_capacity = packet->room;
	congestion_init(&sender->congestion, packet_size);
	flow->receiver.window = sender->window;
	flow->receiver.next = packet->sequence;
	flow->peer_identifier = peer->identifier;
	flow->peer_stamp = packet->stamp;
}

void flow_call(struct flow *flow, const struct flow_options *options, uint64_t now)
{
	init(flow, options, FLOW_CALLING, now);
}

void flow_answer(struct flow *flow, const struct flow_options *options, const struct packet *hello,
		 const struct rxd_greeting *greeting, uint64_t now)
{
	init(flow, options, FLOW_ANSWERING, now);
	agree(flow, hello, greeting);
}

void flow_destroy(struct flow *flow)
{
	segment_destroy_all(flow->sender.heap, &flow->sender.unacknowledged);
	segment_destroy_all(flow->receiver.heap, &flow->receiver.ready);
	segment_destroy_all(flow->receiver.heap, &flow->receiver.early);
}

void flow_fail(struct flow *flow, int error)
{
	if (flow->state == FLOW_FAILED)
		return;
	flow->error = flow->state == FLOW_CALLING && error == -ECONNRESET ? -ECONNREFUSED : error;
	flow->state = FLOW_FAILED;
}

void flow_narrow(struct flow *flow, size_t packet_size)
{
	flow->sender.body_size =
		smaller(flow->sender.body_size, larger(packet_size, PACKET_SIZE_MINIMUM) - PACKET_HEADER_SIZE);
}

static void restart_timer(struct flow *flow, uint64_t now)
{
	flow->timer_base = now;
	flow->timeouts = 0;
}

bool flow_write(struct flow *flow, struct unsent *unsent, unsigned limit, uint64_t now)
{
	bool was_idle = sender_idle(&flow->sender);
	unsigned count = flow->state == FLOW_OPEN ? sender_write(&flow->sender, unsent, limit) : 0;

	if (count && was_idle)
		restart_timer(flow, now);
	if (count)
		flow->probes = 0;
	flow->blocked = unsent->length && count < limit;
	return !flow->blocked;
}

void flow_finish(struct flow *flow, uint64_t now)
{
	if (sender_idle(&flow->sender))
		restart_timer(flow, now);
	flow->blocked = flow->expecting = false;
	if (flow->state != FLOW_OPEN || !sender_finish(&flow->sender))
		flow_fail(flow, -ECONNABORTED);
}

static void open_flow(struct flow *flow, uint64_t now)
{
	if (flow->greeted_at)
		congestion_sample(&flow->sender.congestion, smaller(now - flow->greeted_at, TIMEOUT_LIMIT));
	flow->state = FLOW_OPEN;
	flow->greeting_due = false;
	restart_timer(flow, now);
}

static void take_greeting(struct flow *flow, const struct packet *packet, uint64_t now)
{
	struct rxd_greeting greeting;

	if (packet->type == PACKET_HELLO && flow->state == FLOW_ANSWERING)
		flow->greeting_due = true;
	if (packet->type != PACKET_WELCOME || flow->state != FLOW_CALLING || !greeting_decode(&greeting, packet))
		return;
	agree(flow, packet, &greeting);
	open_flow(flow, now);
	flow->ack_deadline = now + ACK_DELAY; /* the peer must hear from us, even if we have nothing to say */
}

/* An old packet, late or replayed, tells nothing about the peer's state now. */
static void take_acknowledgements(struct flow *flow, const struct packet *packet, uint64_t now)
{
	if (!comes_before(flow->peer_stamp, packet->stamp))
		return;
	flow->peer_stamp = packet->stamp;
	if (sender_acknowledge(&flow->sender, packet, flow->stamp, now) || sender_idle(&flow->sender))
		restart_timer(flow, now);
}

static bool take_data(struct flow *flow, const struct packet *packet, bool reading, uint64_t now)
{
	bool had_gap = !list_empty(&flow->receiver.early);
	enum reception reception = receiver_take(&flow->receiver, packet, reading);

	flow->unacknowledged_packets++;
	flow->unacknowledged_bytes += packet->length;
	if (reception == RECEPTION_DROPPED || had_gap || !list_empty(&flow->receiver.early) || !packet->length ||
	    flow->unacknowledged_packets >= ACK_EVERY_PACKETS || flow->unacknowledged_bytes >= ACK_EVERY_BYTES)
		flow->ack_due = true;
	flow->ack_deadline = smaller(flow->ack_deadline, now + ACK_DELAY);
	return reception == RECEPTION_DIRECT;
}

bool flow_input(struct flow *flow, const struct packet *packet, bool reading, uint64_t now)
{
	if (packet->type == PACKET_RESET)
		flow_fail(flow, -ECONNRESET);
	if (packet->type == PACKET_HELLO || packet->type == PACKET_WELCOME) {
		take_greeting(flow, packet, now);
		return false;
	}
	if (flow->state == FLOW_CALLING || flow->state == FLOW_FAILED || !sender_plausible(&flow->sender, packet) ||
	    comes_before(flow->stamp, packet->echo))
		return false;
	if (flow->state == FLOW_ANSWERING)
		open_flow(flow, now);
	take_acknowledgements(flow, packet, now);
	flow->ack_due |= packet->flags & PACKET_ACK_NOW;
	return packet->type != PACKET_ACK && take_data(flow, packet, reading, now);
}

/* A peer that may be waiting for room hears when half of it is back. */
struct segment *flow_read(struct flow *flow)
{
	struct segment *segment = receiver_read(&flow->receiver);
	size_t half = flow->receiver.capacity / 2;

	if (segment && flow->announced_room < half && receiver_room(&flow->receiver) >= half)
		flow->ack_due = true;
	return segment;
}

static void write_header(struct flow *flow, uint8_t *header, enum packet_type type, uint8_t flags, uint32_t sequence)
{
	struct packet packet = { .type = type,
				 .flags = flags,
				 .room = receiver_room(&flow->receiver),
				 .identifier = flow->peer_identifier,
				 .sequence = sequence,
				 .ack = flow->receiver.next,
				 .stamp = ++flow->stamp,
				 .echo = flow->peer_stamp };

	packet_encode(&packet, header);
	flow->announced_room = packet.room;
	flow->unacknowledged_packets = 0;
	flow->unacknowledged_bytes = 0;
	flow->ack_deadline = NO_DEADLINE;
}

static size_t write_greeting(struct flow *flow, uint8_t *packet, uint64_t now)
{
	write_header(flow, packet, flow->state == FLOW_CALLING ? PACKET_HELLO : PACKET_WELCOME, 0, flow->sender.next);
	greeting_encode(&flow->local, packet + PACKET_HEADER_SIZE);
	flow->greeting_due = false;
	flow->greeted_at = now;
	return PACKET_HEADER_SIZE + GREETING_SIZE;
}

static size_t write_ack(struct flow *flow, uint8_t *packet)
{
	write_header(flow, packet, PACKET_ACK, flow->probe_due ? PACKET_ACK_NOW : 0, flow->sender.next);
	flow->ack_due = flow->probe_due = false;
	return PACKET_HEADER_SIZE + receiver_bitmap(&flow->receiver, packet + PACKET_HEADER_SIZE);
}

unsigned flow_output(struct flow *flow, struct iovec *packets, unsigned limit, uint8_t scratch[FLOW_SCRATCH_SIZE],
		     uint64_t now)
{
	struct segment *segment;
	unsigned count = 0;

	if (flow->state != FLOW_OPEN) {
		if (flow->greeting_due && flow->state != FLOW_FAILED)
			packets[count++] = (struct iovec){ scratch, write_greeting(flow, scratch, now) };
		return count;
	}
	while (count < limit && (segment = sender_next(&flow->sender, flow->stamp + 1, now))) {
		write_header(flow, segment->bytes, segment->length ? PACKET_DATA : PACKET_FINISH, segment->flags,
			     segment->sequence);
		packets[count++] = (struct iovec){ segment->bytes, segment_size(segment) };
	}
	/* Last, where a short packet can join an offloaded send. */
	if (count < limit && (flow->ack_due || flow->probe_due))
		packets[count++] = (struct iovec){ scratch, write_ack(flow, scratch) };
	return count;
}

static uint64_t timeout_deadline(const struct flow *flow)
{
	const struct congestion *congestion = &flow->sender.congestion;
	uint64_t timeout = congestion_timeout(congestion, flow->timeouts), pause;

	if (flow->state == FLOW_ANSWERING)
		return flow->timer_base + ANSWER_PATIENCE;
	if (flow->state == FLOW_CALLING || !sender_idle(&flow->sender))
		return flow->timer_base + timeout;
	if (!flow->blocked && !flow->expecting)
		return NO_DEADLINE;
	pause = congestion_timeout(congestion, flow->probes);
	return flow->timer_base + larger(timeout, smaller(pause, PROBE_INTERVAL_LIMIT));
}

uint64_t flow_deadline(const struct flow *flow)
{
	uint64_t deadline = timeout_deadline(flow);

	return flow->state == FLOW_FAILED ? NO_DEADLINE : smaller(deadline, flow->ack_deadline);
}

void flow_expire(struct flow *flow, uint64_t now)
{
	flow->ack_due |= now >= flow->ack_deadline;
	if (flow->state == FLOW_FAILED || now < timeout_deadline(flow))
		return;
	flow->timer_base = now;
	if (flow->state == FLOW_ANSWERING || flow->timeouts++ >= flow->retries) {
		flow_fail(flow, -ETIMEDOUT);
	} else if (flow->state == FLOW_CALLING) {
		flow->greeting_due = true;
	} else if (sender_idle(&flow->sender)) {
		flow->probe_due = true;
		flow->probes++;
	} else {
		if (flow->timeouts == COLLAPSE_AFTER)
			congestion_collapse(&flow->sender.congestion);
		sender_probe(&flow->sender);
	}
}
