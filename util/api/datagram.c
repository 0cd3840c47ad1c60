/* FI_EP_DGRAM: each datagram holds one whole message frame. */
#include "util/api/request.h"

int datagram_send(struct provider_endpoint *endpoint, const union inet_address *peer,
		  const struct transfer_request *request)
{
	uint8_t header[FRAME_HEADER_LIMIT];
	struct iovec parts[1 + VECTOR_LIMIT] = { { header, frame_encode(&request->frame, header) } };

	memcpy(parts + 1, request->local.parts, request->local.count * sizeof(*parts));
	return endpoint->mailbox->send(endpoint->mailbox, peer, parts, 1 + request->local.count);
}

static bool decode(struct frame *frame, const uint8_t *bytes, size_t length)
{
	if (length < FRAME_FIXED_SIZE || frame_header_size(bytes) != FRAME_FIXED_SIZE || !frame_decode(frame, bytes))
		return false;
	return (frame->type == FRAME_MESSAGE || frame->type == FRAME_TAGGED) && !(frame->flags & FRAME_WANTS_REPLY) &&
	       frame->length == length - FRAME_FIXED_SIZE;
}

/* A message that finds neither a receive nor room is dropped. */
void datagram_receive(struct transport_mailbox *mailbox, const union inet_address *peer, const uint8_t *bytes,
		      size_t length)
{
	struct provider_endpoint *endpoint = mailbox->owner;
	struct arrival arrival = { 0 };
	struct frame frame;

	if (!endpoint->enabled || !decode(&frame, bytes, length))
		return;
	arrival_address(&arrival, &frame, endpoint, peer);
	if (inbox_begin(&arrival) != ADMITTED) {
		inbox_finish(&arrival, FI_ENORX);
		return;
	}
	vector_consume(&arrival.sink, bytes + FRAME_FIXED_SIZE, frame.length);
	inbox_finish(&arrival, 0);
}
