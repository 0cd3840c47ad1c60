#include "rstream/stream/seek.h"

#include <errno.h>
#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/stream/anchor.h"
#include "rstream/stream/local.h"
#include "rstream/stream/offer.h"

/* A door is a listener or a search on another host: each costs descriptors, so few streams have one at a time. */
enum { BUCKETS = 4096, MOST_DOORS = 16, CHANNELS_ASKED = 4, ACCEPT_BATCH = 64, MOST_DOUBLINGS = 11 };

static const uint64_t FIRST_RETRY = 2 * MILLISECOND, UNANSWERED_AFTER = 250 * MILLISECOND;
static const uint64_t DOOR_TURN = 500 * MILLISECOND, QUIET_AFTER = 2 * SECOND, REQUIRED_WITHIN = 3 * SECOND;

static struct stream *buckets[BUCKETS];
static unsigned doors;

static struct stream **bucket(uint16_t local_port, uint16_t peer_port)
{
	return &buckets[(local_port * 31 + peer_port) % BUCKETS];
}

struct message seek_message(const struct stream *stream, enum message_type type)
{
	const struct search *search = &stream->search;
	struct message message = { .type = type, .bytes = { 0 } };

	memcpy(message.local, &search->tuple.local, sizeof message.local);
	memcpy(message.peer, &search->tuple.peer, sizeof message.peer);
	message.local_port = search->tuple.local_port;
	message.peer_port = search->tuple.peer_port;
	message.features = FEATURES;
	message.inode = search->local ? search->inode : 0;
	return message;
}

void seek_ask(struct stream *stream, struct channel *channel)
{
	struct message message = seek_message(stream, MESSAGE_SEEK);

	message.from = stream->connector;
	message.number = offer_window(stream);
	offer_list_transports(stream, &message);
	if (channel_is_clear(channel))
		channel_send(channel, &message);
}

static bool may_speak_for_peer(const struct channel *channel, const struct search *search)
{
	if (!channel->session)
		return search->local && search->peer_inode && local_may_speak(channel->who.uid, search->peer_uid);
	return !search->local && IN6_ARE_ADDR_EQUAL(&channel->anchor.peer, &search->tuple.peer) &&
	       IN6_ARE_ADDR_EQUAL(&channel->anchor.local, &search->tuple.local);
}

static bool is_about(const struct message *message, const struct tuple *tuple)
{
	return message->peer_port == tuple->local_port && message->local_port == tuple->peer_port &&
	       !memcmp(message->peer, &tuple->local, sizeof message->peer) &&
	       !memcmp(message->local, &tuple->peer, sizeof message->local);
}

static void locate_peer(struct search *search)
{
	if (!search->peer_inode)
		search->local = local_find_peer(&search->tuple, &search->peer_uid, &search->peer_inode);
	if (!search->local)
		search->peer_inode = 0;
}

struct stream *seek_find(struct channel *channel, const struct message *message)
{
	bool from_connector = message->type != MESSAGE_SEEK || message->from;

	for (struct stream *stream = *bucket(message->peer_port, message->local_port); stream;
	     stream = stream->search.next) {
		struct search *search = &stream->search;

		lock(&stream->lock);
		if (stream->phase == PHASE_SEEKING && stream->connector != from_connector &&
		    is_about(message, &search->tuple)) {
			if (search->local)
				locate_peer(search);
			if (may_speak_for_peer(channel, search) && message->inode == search->peer_inode)
				return stream;
		}
		unlock(&stream->lock);
	}
	return NULL;
}

void seek_blame(struct channel *channel, enum reason reason)
{
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct stream *stream = buckets[i]; stream; stream = stream->search.next)
			if (may_speak_for_peer(channel, &stream->search))
				stream->search.blame = reason;
}

static bool has_door(const struct search *search)
{
	return search->listener >= 0 || search->remote;
}

static void close_door(struct search *search)
{
	doors -= has_door(search);
	loop_drop(&search->listener, &search->source);
	if (search->remote)
		remote_search_stop(search->remote);
	search->remote = NULL;
}

static bool admit(struct search *search, int fd, const struct ucred *who)
{
	if (local_may_speak(who->uid, search->peer_uid))
		return true;
	search->blame = REASON_STRANGER;
	hidden_close(&fd);
	return false;
}

/* The one who knocked speaks first. */
static void on_knock(struct source *source, uint32_t events)
{
	struct search *search = container_of(source, struct search, source);
	struct ucred who;

	(void)events;
	for (int i = 0; i < ACCEPT_BATCH; i++) {
		int fd = local_accept(search->listener, &who);

		if (fd < 0) {
			if (fd != -EAGAIN)
				close_door(search);
			return;
		}
		if (admit(search, fd, &who))
			channel_open_local(fd, &who, 1);
	}
}

static struct channel *channel_to(const struct ucred *who)
{
	for (struct channel *channel = channel_first(); channel && who->pid; channel = channel->next)
		if (!channel->session && channel->who.pid == who->pid && channel->who.uid == who->uid && !channel->deaf)
			return channel;
	return NULL;
}

static bool knock(struct stream *stream)
{
	struct search *search = &stream->search;
	struct ucred who;
	int fd = local_knock(&search->tuple, stream->connector, &who);

	if (fd == -EMFILE)
		search->blame = REASON_DESCRIPTORS;
	if (fd < 0 || !admit(search, fd, &who))
		return false;

	struct channel *channel = channel_to(&who);

	if (channel)
		hidden_close(&fd);
	else
		channel = channel_open_local(fd, &who, 0);
	if (channel)
		seek_ask(stream, channel);
	else
		search->blame = REASON_DESCRIPTORS;
	return true;
}

/* Streams that search at the same time each find the peer's process. */
static struct channel *keep_one_channel(const struct search *search, int fd, struct remote_session *session)
{
	for (struct channel *channel = channel_first(); channel; channel = channel->next) {
		if (channel->session && remote_is_duplicate(session, channel->session) &&
		    may_speak_for_peer(channel, search)) {
			hidden_close(&fd);
			remote_session_free(session);
			return channel;
		}
	}
	return channel_open_remote(fd, session, &search->tuple);
}

static void on_found(void *owner, int fd, struct remote_session *session)
{
	struct stream *stream = owner;

	lock(&stream->lock);
	struct channel *channel = keep_one_channel(&stream->search, fd, session);

	close_door(&stream->search);
	if (channel && stream->phase == PHASE_SEEKING)
		seek_ask(stream, channel);
	unlock(&stream->lock);
}

static void open_door(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;

	if (doors >= MOST_DOORS)
		return;
	if (search->local) {
		search->listener = local_listen(&search->tuple, stream->connector);
		if (search->listener >= 0 && loop_watch(search->listener, EPOLLIN, &search->source))
			hidden_close(&search->listener);
	} else {
		search->remote =
			remote_search_start(&search->tuple, stream->connector, on_found, stream, &search->blame);
	}
	search->opened_at = now;
	doors += has_door(search);
}

static bool ask_known_channels(struct stream *stream)
{
	unsigned asked = 0;

	for (struct channel *channel = channel_first(); channel && asked < CHANNELS_ASKED; channel = channel->next) {
		if (may_speak_for_peer(channel, &stream->search)) {
			seek_ask(stream, channel);
			asked++;
		}
	}
	return asked;
}

static bool is_loopback(const struct in6_addr *address)
{
	return IN6_IS_ADDR_LOOPBACK(address) || (IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == 127);
}

/* Returns why the search should end, if it should. */
static enum reason attempt(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;

	locate_peer(search);
	if (search->local && !search->peer_inode)
		return REASON_NONE;
	if (!search->local) {
		enum reason obstacle = is_loopback(&search->tuple.peer) ? REASON_NO_PEER
				       : !offer_can_leave_host()	? REASON_NO_TRANSPORT
									: remote_allowed(&search->tuple);

		if (obstacle)
			return obstacle;
	}
	/* Most streams lead to a process that we know, so that gets a head start. */
	if (ask_known_channels(stream) && search->attempts < 2)
		return REASON_NONE;
	if (search->remote)
		search->blame = remote_search_reason(search->remote);
	if (!has_door(search)) {
		if (!search->local || !knock(stream))
			open_door(stream, now);
	} else if (doors > MOST_DOORS / 2 && now - search->opened_at > DOOR_TURN) {
		close_door(search);
	}
	return REASON_NONE;
}

static enum reason begin(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;

	if (!anchor_identify(stream->fd, &search->tuple))
		return REASON_CLOSED;
	stream->pin = settings_exclude(&search->tuple);
	if (stream->pin)
		return stream->pin;

	struct stream **first = bucket(search->tuple.local_port, search->tuple.peer_port);

	*search = (struct search){ .tuple = search->tuple, .inode = search->inode, .next = *first, .listener = -1 };
	search->source.ready = on_knock;
	search->began = search->active_at = now;
	search->blame = REASON_NO_PEER;
	search->listed = true;
	*first = stream;
	return REASON_NONE;
}

void seek_end(struct stream *stream)
{
	struct search *search = &stream->search;

	search->due = 0;
	if (!search->listed)
		return;

	struct stream **at = bucket(search->tuple.local_port, search->tuple.peer_port);

	while (*at != stream)
		at = &(*at)->search.next;
	*at = search->next;
	search->listed = false;
	close_door(search);
}

static enum reason try_once(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;
	int state = anchor_state(stream->fd);

	if (state == TCP_SYN_SENT || state == TCP_SYN_RECV)
		return REASON_NONE;
	if (state != TCP_ESTABLISHED)
		return REASON_CLOSED;

	enum reason end = search->listed ? REASON_NONE : begin(stream, now);

	if (end)
		return end;
	if (search->heat != stream->heat) {
		search->heat = stream->heat;
		search->active_at = now;
	}
	if (settings.require ? now - search->began > REQUIRED_WITHIN : now - search->active_at > QUIET_AFTER)
		return search->blame;
	end = attempt(stream, now);
	if (now - search->began >= UNANSWERED_AFTER)
		stream_explain(stream, search->blame);
	return end;
}

uint64_t seek_attend(struct stream *stream, uint64_t now)
{
	struct search *search = &stream->search;

	if (now < search->due)
		return search->due;

	enum reason end = try_once(stream, now);

	if (end) {
		stream_rest(stream, end);
		return NEVER;
	}
	search->due = now + (FIRST_RETRY << least(search->attempts++, MOST_DOUBLINGS));
	return search->due;
}

void seek_forget(void)
{
	memset(buckets, 0, sizeof buckets);
	doors = 0;
}
