#include "rstream/stream/dispatch.h"

#include "rstream/stream/bell.h"
#include "rstream/stream/epoch.h"
#include "rstream/stream/offer.h"
#include "rstream/stream/seek.h"

/* Returns the stream locked. */
static struct stream *seated(struct channel *channel, uint64_t handle, bool any_generation)
{
	struct stream *stream = channel_find(channel, handle);

	if (!stream)
		return NULL;
	lock(&stream->lock);
	if (stream_is_engaged(stream) && stream->attachment.channel == channel &&
	    (any_generation || stream->attachment.handle == handle))
		return stream;
	unlock(&stream->lock);
	return NULL;
}

static void for_each_seated(struct channel *channel, void (*act)(struct stream *))
{
	for (uint32_t seat = 0; seat < channel->seats_used; seat++) {
		struct stream *stream = seated(channel, seat, true);

		if (stream) {
			act(stream);
			stream_unlock(stream);
		}
	}
}

static void leave_deaf_channel(struct stream *stream)
{
	stream_hand_back(stream, REASON_DESCRIPTORS, URGENCY_GENTLE);
}

/* A message that makes no sense costs the stream that it names. False when it names none. */
static bool reset_addressee(struct channel *channel, const struct message *message)
{
	struct stream *stream = seated(channel, message->to, false);

	if (!stream)
		return false;
	stream->link->state = LINK_CORRUPT;
	epoch_step(stream);
	stream_unlock(stream);
	return true;
}

static void to_epoch(struct channel *channel, const struct message *message)
{
	struct stream *stream = seated(channel, message->to, false);

	if (!stream) {
		if (message->type == MESSAGE_ACCEPT)
			offer_decline(channel, message, REASON_PEER_LEFT);
		return;
	}
	if (message->type == MESSAGE_NOTICE)
		stream_hear(stream, &message->notice);
	else if (message->type == MESSAGE_ACCEPT)
		stream_accepted(stream, message->from);
	else
		stream_declined(stream, message->reason);
	stream_unlock(stream);
}

static void to_search(struct channel *channel, const struct message *message, int fd)
{
	struct stream *stream = seek_find(channel, message);

	channel->features = message->features;
	if (!stream) {
		if (message->type == MESSAGE_OFFER)
			offer_decline(channel, message, REASON_UPGRADING);
		return;
	}
	if (message->type == MESSAGE_OFFER)
		offer_take(stream, channel, message, fd);
	else if (message->type == MESSAGE_REFUSE)
		offer_refused(stream, message->reason);
	else if (stream->connector)
		offer_make(stream, channel, message);
	else
		seek_ask(stream, channel);
	stream_unlock(stream);
}

bool dispatch_message(struct channel *channel, const struct message *message, size_t length, int *fd)
{
	if (message->version != MESSAGE_VERSION) {
		seek_blame(channel, REASON_VERSION);
		return false;
	}
	if (length != sizeof *message)
		return length >= offsetof(struct message, from) && reset_addressee(channel, message);

	switch (message->type) {
	case MESSAGE_MAILBOX:
		return bells_take_mailbox(channel, *fd);
	case MESSAGE_BELL:
		if (!channel->mailbox || !bells_take_bell(channel, message->number, fd))
			return false;
		if (channel->deaf)
			for_each_seated(channel, leave_deaf_channel);
		return true;
	case MESSAGE_SEEK:
	case MESSAGE_REFUSE:
	case MESSAGE_OFFER:
		to_search(channel, message, *fd);
		return true;
	case MESSAGE_ACCEPT:
	case MESSAGE_DECLINE:
	case MESSAGE_NOTICE:
		to_epoch(channel, message);
		return true;
	default:
		return reset_addressee(channel, message);
	}
}

void dispatch_end(struct channel *channel)
{
	for_each_seated(channel, stream_peer_died);
}
