#include "rstream/peer/discovery.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/peer/local.h"

/* A listener, or a search on another host, costs descriptors; so few searches have such a rendezvous at a time. */
enum { BUCKETS = 4096, MOST_RENDEZVOUS = 16, ACCEPT_BATCH = 64 };

static const uint64_t RENDEZVOUS_TURN = 500 * MILLISECOND;

static struct discovery *buckets[BUCKETS];
static unsigned rendezvous_count;

static struct discovery **bucket(uint16_t local_port, uint16_t peer_port)
{
	return &buckets[(local_port * 31 + peer_port) % BUCKETS];
}

static bool is_trusted(struct peer *peer, const struct discovery *search)
{
	if (local_needs_witness(peer->who.uid, search->peer_uid))
		return witness_vouches(peer, &search->tuple, search->began);
	return local_may_speak(peer->who.uid, search->peer_uid);
}

static bool may_speak_for_peer(struct peer *peer, const struct discovery *search)
{
	if (!peer_is_remote(peer))
		return search->local && search->peer_inode && is_trusted(peer, search);
	return !search->local && IN6_ARE_ADDR_EQUAL(&peer->anchor.peer, &search->tuple.peer) &&
	       IN6_ARE_ADDR_EQUAL(&peer->anchor.local, &search->tuple.local);
}

static bool is_about(const struct message *message, const struct tuple *tuple)
{
	return message->peer_port == tuple->local_port && message->local_port == tuple->peer_port &&
	       !memcmp(message->peer, &tuple->local, sizeof message->peer) &&
	       !memcmp(message->local, &tuple->peer, sizeof message->local);
}

static void locate_peer(struct discovery *search)
{
	if (!search->peer_inode)
		search->local = local_find_peer(&search->tuple, search->began, &search->peer_uid, &search->peer_inode);
	if (!search->local)
		search->peer_inode = 0;
}

struct discovery *discovery_find(struct peer *peer, const struct message *message, struct discovery *after)
{
	bool from_connector = message->type != MESSAGE_SEEK || message->from;
	struct discovery *search = after ? after->next : *bucket(message->peer_port, message->local_port);

	for (; search; search = search->next) {
		if (search->connector == from_connector || !is_about(message, &search->tuple))
			continue;
		if (search->local)
			locate_peer(search);
		if (may_speak_for_peer(peer, search) && message->inode == search->peer_inode)
			return search;
	}
	return NULL;
}

void discovery_blame(struct peer *peer, enum reason reason)
{
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct discovery *search = buckets[i]; search; search = search->next)
			if (may_speak_for_peer(peer, search))
				search->blame = reason;
}

static bool has_rendezvous(const struct discovery *search)
{
	return search->listener >= 0 || search->remote;
}

static void close_rendezvous(struct discovery *search)
{
	rendezvous_count -= has_rendezvous(search);
	loop_drop(&search->listener, &search->source);
	if (search->remote)
		remote_search_stop(search->remote);
	search->remote = NULL;
}

static bool admit(struct discovery *search, int fd, const struct ucred *who)
{
	if (local_may_speak(who->uid, search->peer_uid))
		return true;
	if (local_needs_witness(who->uid, search->peer_uid)) {
		search->blame = REASON_UNPROVEN;
		return true;
	}
	search->blame = REASON_STRANGER;
	hidden_close(&fd);
	return false;
}

/* The one who knocked speaks first. */
static void on_knock(struct source *source, uint32_t events)
{
	struct discovery *search = container_of(source, struct discovery, source);
	struct ucred who;

	(void)events;
	for (int i = 0; i < ACCEPT_BATCH; i++) {
		int fd = local_accept(search->listener, &who);

		if (fd < 0) {
			if (fd != -EAGAIN)
				close_rendezvous(search);
			return;
		}
		if (admit(search, fd, &who))
			peer_open_local(fd, &who, 1);
	}
}

static struct peer *known_peer(const struct ucred *who)
{
	for (struct peer *peer = peer_first(); peer && who->pid; peer = peer->next)
		if (!peer_is_remote(peer) && peer->who.pid == who->pid && peer->who.uid == who->uid && !peer->deaf)
			return peer;
	return NULL;
}

/* False when nobody listens. *found stays NULL if the channel cannot be had. */
static bool knock(struct discovery *search, struct peer **found)
{
	struct ucred who;
	int fd = local_knock(&search->tuple, search->connector, &who);

	if (fd == -EMFILE)
		search->blame = REASON_DESCRIPTORS;
	if (fd < 0 || !admit(search, fd, &who))
		return false;
	*found = known_peer(&who);
	if (*found)
		hidden_close(&fd);
	else
		*found = peer_open_local(fd, &who, 0);
	if (!*found)
		search->blame = REASON_DESCRIPTORS;
	return true;
}

/* Streams that search at the same time each find the peer's process. */
static struct peer *keep_one_peer(const struct discovery *search, int fd, struct remote_session *session)
{
	for (struct peer *peer = peer_first(); peer; peer = peer->next) {
		if (peer->channel.session && remote_is_duplicate(session, peer->channel.session) &&
		    may_speak_for_peer(peer, search)) {
			hidden_close(&fd);
			remote_session_free(session);
			return peer;
		}
	}
	return peer_open_remote(fd, session, &search->tuple);
}

static void on_found(void *owner, int fd, struct remote_session *session)
{
	struct discovery *search = owner;
	struct peer *peer = keep_one_peer(search, fd, session);

	close_rendezvous(search);
	if (peer)
		search->found(search, peer);
}

static void open_rendezvous(struct discovery *search, uint64_t now)
{
	if (rendezvous_count >= MOST_RENDEZVOUS)
		return;
	if (search->local) {
		search->listener = local_listen(&search->tuple, search->connector);
		if (search->listener >= 0 && loop_watch(search->listener, EPOLLIN, &search->source))
			hidden_close(&search->listener);
	} else {
		search->remote =
			remote_search_start(&search->tuple, search->connector, on_found, search, &search->blame);
	}
	search->opened_at = now;
	rendezvous_count += has_rendezvous(search);
}

static unsigned list_known_peers(const struct discovery *search, struct peer **peers)
{
	unsigned count = 0;

	for (struct peer *peer = peer_first(); peer && count < DISCOVERY_ASKS - 1; peer = peer->next)
		if (may_speak_for_peer(peer, search))
			peers[count++] = peer;
	return count;
}

static enum reason obstacle_to_other_host(const struct discovery *search, bool may_leave_host)
{
	enum reason unseen = local_why_unseen(&search->tuple);

	if (unseen)
		return unseen;
	return may_leave_host ? remote_allowed(&search->tuple) : REASON_NO_TRANSPORT;
}

enum reason discovery_attempt(struct discovery *search, bool may_leave_host, uint64_t now,
			      struct peer *peers[DISCOVERY_ASKS + 1])
{
	bool early = search->attempts++ < 2;

	memset(peers, 0, (DISCOVERY_ASKS + 1) * sizeof(struct peer *));
	locate_peer(search);
	if (search->local && !search->peer_inode)
		return REASON_NONE;

	enum reason obstacle = search->local ? REASON_NONE : obstacle_to_other_host(search, may_leave_host);

	if (obstacle)
		return obstacle;

	unsigned known = list_known_peers(search, peers);

	/* Most streams lead to a process that we know, so that gets a head start. */
	if (known && early)
		return REASON_NONE;
	if (search->remote)
		search->blame = remote_search_reason(search->remote);
	if (!has_rendezvous(search)) {
		if (!search->local || !knock(search, &peers[known]))
			open_rendezvous(search, now);
	} else if (rendezvous_count > MOST_RENDEZVOUS / 2 && now - search->opened_at > RENDEZVOUS_TURN) {
		close_rendezvous(search);
	}
	return REASON_NONE;
}

void discovery_begin(struct discovery *search, const struct tuple *tuple, bool connector,
		     void (*found)(struct discovery *, struct peer *))
{
	struct discovery **first = bucket(tuple->local_port, tuple->peer_port);

	*search = (struct discovery){ .tuple = *tuple,
				      .connector = connector,
				      .found = found,
				      .listed = true,
				      .began = clock_now(),
				      .blame = REASON_NO_PEER,
				      .next = *first,
				      .source.ready = on_knock,
				      .listener = -1 };
	*first = search;
}

void discovery_end(struct discovery *search)
{
	if (!search->listed)
		return;

	struct discovery **at = bucket(search->tuple.local_port, search->tuple.peer_port);

	while (*at != search)
		at = &(*at)->next;
	*at = search->next;
	search->listed = false;
	close_rendezvous(search);
}

void discovery_forget(void)
{
	memset(buckets, 0, sizeof buckets);
	rendezvous_count = 0;
}
