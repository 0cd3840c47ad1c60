/* What any thread does with an open peer: it sends, asks after the channel, and leaves work for peer.c's job. */
#include <errno.h>
#include <sys/epoll.h>

#include "rstream/base/anchor.h"
#include "rstream/base/hidden.h"
#include "rstream/peer/peer.h"

void peer_break(struct peer *peer)
{
	check_held(&peer->lock);
	/* One that has ended may be freed at any moment, and must not be posted again. */
	if (peer->channel.fd < 0)
		return;
	peer->broken = true;
	loop_post(&peer->job);
}

void peer_keep_time(struct peer *peer)
{
	check_held(&peer->lock);
	if (peer->keeps_time || peer->channel.fd < 0)
		return;
	peer->keeps_time = true;
	loop_post(&peer->job);
}

static long flush_doorbells(struct peer *peer)
{
	for (unsigned i = 0; i < PEER_DOORBELLS; i++) {
		struct message message = { .type = MESSAGE_DOORBELL, .number = i, .bytes = { 0 } };
		int *unsent = &peer->doorbells[i].unsent;
		long error = *unsent < 0 ? 0 : channel_send_with(&peer->channel, &message, *unsent);

		if (error)
			return error;
		hidden_close(unsent);
	}
	return 0;
}

void peer_flush(struct peer *peer)
{
	check_held(&peer->lock);
	if (peer->channel.fd < 0)
		return;

	long result = flush_doorbells(peer) ?: channel_flush(&peer->channel);

	if ((result == -EAGAIN) != peer->writing) {
		peer->writing = !peer->writing;
		loop_rewatch(peer->channel.fd, EPOLLIN | (peer->writing ? EPOLLOUT : 0), &peer->source);
	}
	if (result && result != -EAGAIN)
		peer_break(peer);
}

static void send_message(struct peer *peer, const struct message *message, bool may_wait)
{
	lock(&peer->lock);
	if (!channel_queue(&peer->channel, message))
		peer_break(peer);
	else if (may_wait && peer->channel.fd >= 0)
		loop_post(&peer->job);
	else if (!peer->writing)
		peer_flush(peer);
	unlock(&peer->lock);
}

void peer_send(struct peer *peer, const struct message *message)
{
	send_message(peer, message, false);
}

void peer_send_soon(struct peer *peer, const struct message *message)
{
	send_message(peer, message, peer_is_remote(peer) && loop_is_this_thread());
}

bool peer_send_with(struct peer *peer, const struct message *message, int fd)
{
	lock(&peer->lock);
	bool sent = peer->channel.fd >= 0 && !peer->writing && !channel_send_with(&peer->channel, message, fd);

	unlock(&peer->lock);
	return sent;
}

bool peer_is_clear(struct peer *peer)
{
	lock(&peer->lock);
	bool clear = peer->channel.fd >= 0 && !peer->writing && !peer->broken && !peer->deaf;

	unlock(&peer->lock);
	return clear;
}

bool peer_is_ending(struct peer *peer)
{
	lock(&peer->lock);
	bool ending = peer->channel.fd < 0 || peer->broken;

	unlock(&peer->lock);
	return ending;
}

static bool has_unheard_message(const struct peer *peer)
{
	return loop_is_this_thread() ? channel_has_read_ahead(&peer->channel) : peer->receiving;
}

bool peer_has_news(struct peer *peer)
{
	lock(&peer->lock);
	/* In this order, since the flag is set before a message leaves the socket. */
	bool news = peer->channel.fd >= 0 && (anchor_unread(peer->channel.fd) || has_unheard_message(peer));

	unlock(&peer->lock);
	return news;
}

bool peer_will_hear(struct peer *peer)
{
	lock(&peer->lock);
	if (!peer->writing)
		peer_flush(peer);

	bool delivered =
		peer->channel.fd >= 0 && !peer->writing && (!peer_is_remote(peer) || !anchor_unsent(peer->channel.fd));

	unlock(&peer->lock);
	return delivered;
}

bool peer_has_hung_up(struct peer *peer)
{
	lock(&peer->lock);
	bool gone = peer->channel.fd < 0 || anchor_poll(peer->channel.fd) & POLLHUP;

	unlock(&peer->lock);
	return gone;
}

bool peer_is_unreachable(const struct peer *peer)
{
	return peer_is_remote(peer) && anchor_info(peer->channel.fd).retransmits;
}

bool peer_hold(struct peer *peer)
{
	check_held(&peer->lock);
	peer->streams += peer->channel.fd >= 0;
	return peer->channel.fd >= 0;
}
