/* Takes each of a peer's messages to the stream that it concerns, and locks that. Service thread only. */
#include "rstream/peer/discovery.h"
#include "rstream/peer/mailbox.h"
#include "rstream/stream/status_table.h"
#include "rstream/upgrade/parts.h"

/* Returns the stream locked. */
static struct stream *lock_addressee(struct peer *peer, uint64_t handle, bool any_generation)
{
	struct stream *stream = peer_find(peer, handle);

	if (!stream)
		return NULL;
	lock(&stream->lock);
	if (stream_is_engaged(stream) && stream->attachment.peer == peer &&
	    (any_generation || stream->attachment.handle == handle))
		return stream;
	unlock(&stream->lock);
	return NULL;
}

static void for_each_stream(struct peer *peer, void (*act)(struct stream *))
{
	for (uint32_t slot = 0; slot < peer->slots_used; slot++) {
		struct stream *stream = lock_addressee(peer, slot, true);

		if (stream) {
			act(stream);
			stream_unlock(stream);
		}
	}
}

static void leave_deaf_peer(struct stream *stream)
{
	stream_hand_back(stream, REASON_DESCRIPTORS, URGENCY_GENTLE);
}

/* A message that makes no sense costs the stream that it names. False when it names none. */
static bool reset_addressee(struct peer *peer, const struct message *message)
{
	struct stream *stream = lock_addressee(peer, message->to, false);

	if (!stream)
		return false;
	stream->session.link->state = LINK_CORRUPT;
	stream_step(stream);
	stream_unlock(stream);
	return true;
}

static void to_epoch(struct peer *peer, const struct message *message)
{
	struct stream *stream = lock_addressee(peer, message->to, false);

	if (!stream) {
		if (message->type == MESSAGE_ACCEPT)
			offer_decline(peer, message, REASON_PEER_LEFT);
		return;
	}
	if (message->type == MESSAGE_NOTICE)
		stream_hear(stream, &message->notice);
	else if (message->type == MESSAGE_INVITATION)
		stream_owner.invited(stream, &message->iomap);
	else if (message->type == MESSAGE_ACCEPT)
		stream_accepted(stream, message->from);
	else
		stream_declined(stream, message->reason);
	stream_unlock(stream);
}

static bool hear(struct peer *peer, const struct message *message, size_t length, int *fd)
{
	if (message->version != MESSAGE_VERSION) {
		discovery_blame(peer, REASON_VERSION);
		/* Any message of ours gives the peer the same reason. One that has knocked gets its last word anyway.
		 */
		if (peer->admitted)
			offer_decline(peer, message, REASON_VERSION);
		return false;
	}
	if (!peer->admitted)
		return length == sizeof *message && offer_admit(peer, message, fd);
	if (length != sizeof *message)
		return length >= offsetof(struct message, from) && reset_addressee(peer, message);

	switch (message->type) {
	case MESSAGE_MAILBOX:
		if (!mailbox_take(peer, *fd))
			return false;
		requests_create(peer);
		return true;
	case MESSAGE_DOORBELL:
		if (!peer->mailbox || !mailbox_take_doorbell(peer, message->number, fd))
			return false;
		if (peer->deaf)
			for_each_stream(peer, leave_deaf_peer);
		return true;
	case MESSAGE_PROOFS:
		if (!discovery_takes_proof(peer))
			return false;
		proof_hear(peer, fd, message->to);
		return true;
	case MESSAGE_TRUNK:
		trunk_hear(&peer->trunks, message);
		return true;
	case MESSAGE_LINK_REQUESTS:
		requests_take(peer, *fd);
		return true;
	case MESSAGE_POOLED:
	case MESSAGE_POOLED_GONE:
		return peer->mailbox && pooled_links_hear(peer, message, *fd);
	case MESSAGE_SEEK:
	case MESSAGE_REFUSE:
	case MESSAGE_OFFER:
		offer_hear(peer, message, *fd);
		return true;
	case MESSAGE_ACCEPT:
	case MESSAGE_DECLINE:
	case MESSAGE_NOTICE:
	case MESSAGE_INVITATION:
		to_epoch(peer, message);
		return true;
	default:
		return reset_addressee(peer, message);
	}
}

static void lose(struct peer *peer)
{
	if (peer->ignored)
		discovery_blame(peer, REASON_VERSION);
	for_each_stream(peer, stream_peer_died);
}

static void count_wrong_proof(void)
{
	status_table_count_wrong_proof();
	totals_count_wrong_proof();
}

const struct peer_handlers dispatch_handlers = { hear, lose, count_wrong_proof };
