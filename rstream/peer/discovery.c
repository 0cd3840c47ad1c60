#include "rstream/peer/discovery.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/foreign.h"
#include "rstream/peer/redirection.h"

/* A listener in this namespace costs a descriptor, so few searches have one at a time. */
enum { BUCKETS = 4096, MOST_RENDEZVOUS = 16, ACCEPT_BATCH = 64 };
/* So many attempts are left to a meeting, before a key is used to look on the network too. */
enum { MEETING_HEAD_START = 4 };

static const uint64_t RENDEZVOUS_TURN = 500 * MILLISECOND, MEETING_PATIENCE = 200 * MILLISECOND;
/* The second is longer than a stream's longest back-off. */
static const uint64_t ACQUAINTED_FOR = SECOND, REFUSAL_REMEMBERED_FOR = 60 * SECOND;

LIST_HEAD(discoveries, discovery);

static struct {
	struct discoveries buckets[BUCKETS];
	unsigned rendezvous_count;
} searches;

static struct discoveries *bucket(uint16_t local_port, uint16_t peer_port)
{
	return &searches.buckets[(local_port * 31 + peer_port) % BUCKETS];
}

static bool may_speak_for_peer(struct peer *peer, const struct discovery *search)
{
	if (!search->at_home)
		return false;
	if (peer->kind == PEER_MET)
		return meeting_was_with(&search->meeting, peer);
	if (peer->kind == PEER_LOCAL)
		return search->local && search->peer_inode && local_may_speak(peer->who.uid, search->peer_uid);
	return !search->local && IN6_ARE_ADDR_EQUAL(&peer->anchor.peer, &search->tuple.peer) &&
	       IN6_ARE_ADDR_EQUAL(&peer->anchor.local, &search->tuple.local) &&
	       peer->anchor.scope == search->tuple.scope &&
	       remote_has_called(peer->channel.session) == search->connector &&
	       remote_is_current(peer->channel.session);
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
		search->local =
			local_find_peer(&search->sent_as, search->began, &search->peer_uid, &search->peer_inode);
	if (!search->local)
		search->peer_inode = 0;
}

/* Looks for the peer's socket under the addresses that NAT gives our packets. False while those are awaited. */
static bool follow_redirection(struct discovery *search, const struct local_socket *ours)
{
	if (!search->captured->peer_port) {
		if (!redirection_is_likely(ours, search->connector, search->began))
			return true;
		search->capture_write(search);
		return false;
	}
	if (tuple_equals(search->captured, &search->tuple))
		return true;
	search->sent_as = *search->captured;
	locate_peer(search);
	if (!search->local)
		search->sent_as = search->tuple;
	else if (search->blame == REASON_NAT)
		search->blame = REASON_NO_PEER;
	return true;
}

/* The two ends meet under the name that the connector has for the connection. */
static const struct tuple *rendezvous_tuple(const struct discovery *search)
{
	return search->connector ? &search->tuple : &search->sent_as;
}

void discovery_describe(const struct discovery *search, const struct peer *peer, uint64_t inode,
			struct message *message)
{
	memcpy(message->local, &search->sent_as.local, sizeof message->local);
	memcpy(message->peer, &search->sent_as.peer, sizeof message->peer);
	message->local_port = search->sent_as.local_port;
	message->peer_port = search->sent_as.peer_port;
	if (peer->kind == PEER_MET)
		message->inode = search->meeting.token;
	else if (search->local)
		message->inode = inode;
	if (peer_is_remote(peer))
		message->flags |= vetting_flags(&search->vetting) | (meeting_is_wanted() ? SEEK_MEETS : 0);
}

static struct discovery *search_of(struct meeting *meeting)
{
	return container_of(meeting, struct discovery, meeting);
}

struct discovery *discovery_find(struct peer *peer, const struct message *message, struct discovery *after)
{
	bool from_connector = message->type != MESSAGE_SEEK || message->from;

	/* Behind NAT the two ends have different names for the connection. */
	if (peer->kind == PEER_MET) {
		struct meeting *meeting = after ? NULL : meeting_find(peer, message->inode, !from_connector);

		return meeting && search_of(meeting)->at_home ? search_of(meeting) : NULL;
	}

	struct discovery *search =
		after ? LIST_NEXT(after, entry) : LIST_FIRST(bucket(message->peer_port, message->local_port));

	for (; search; search = LIST_NEXT(search, entry)) {
		if (search->connector == from_connector || !is_about(message, &search->tuple))
			continue;
		if (search->local)
			locate_peer(search);
		if (may_speak_for_peer(peer, search) && message->inode == search->peer_inode)
			return search;
	}
	return NULL;
}

bool discovery_was_with(const struct discovery *search, const struct peer *peer)
{
	return search->holder == peer && search->holder_generation == peer->generation;
}

bool discovery_believes(struct discovery *search, struct peer *peer, const struct message *message)
{
	if (!discovery_takes_proof(peer) || discovery_was_with(search, peer))
		return true;
	if (!(message->flags & SEEK_SHOWS))
		return false;
	if (!proof_check(peer, search->peer_inode)) {
		search->blame = peer->proof.spared ? REASON_DESCRIPTORS : REASON_UNPROVEN;
		return false;
	}
	search->holder = peer;
	search->holder_generation = peer->generation;
	if (search->blame == REASON_UNPROVEN)
		search->blame = REASON_NO_PEER;
	return true;
}

static void remember(struct discovery *search, struct peer *peer, uint64_t time)
{
	search->acquaintance.peer = peer;
	search->acquaintance.generation = peer->generation;
	search->acquaintance.until = most(search->acquaintance.until, clock_now() + time);
	peer->kept_until = most(peer->kept_until, search->acquaintance.until);
}

static void learn_syn(struct discovery *search)
{
	if (!search->vetting.knows || !search->connector)
		vetting_learn(&search->vetting, search->connector, search->marks(search), search->peer_can_know_syn);
}

enum reason discovery_vet(struct discovery *search, struct peer *peer, const struct message *message)
{
	if (!peer_is_remote(peer))
		return REASON_NONE;
	learn_syn(search);

	enum reason verdict = vetting_judge(&search->vetting, message->flags);

	if (verdict != REASON_PROXY)
		remember(search, peer, ACQUAINTED_FOR);
	/* Between containers the key stands in for a SYN that the kernel does not show. */
	if (verdict == REASON_NO_PROOF && message->flags & SEEK_MEETS && meeting_is_wanted())
		return REASON_NONE;
	if (verdict)
		search->blame = verdict;
	return verdict;
}

enum reason discovery_check_route(const struct discovery *search, struct peer *peer, int fd)
{
	if (!peer_is_remote(peer))
		return REASON_NONE;

	struct route_signs signs = route_signs_of(fd, &search->tuple, search->connector);

	/* The path's MTU may have changed for both. */
	if (signs.mtu != peer->signs.mtu)
		peer->signs = route_signs_of(peer->channel.fd, &search->tuple, search->connector);
	if (memcmp(&signs, &peer->signs, sizeof signs) != 0)
		return REASON_ROUTE;
	return route_check_side(fd, &search->tuple, search->connector, peer->client_port);
}

void discovery_note_refusal(struct discovery *search, struct peer *peer, enum reason why)
{
	if (!peer_is_remote(peer))
		return;
	remember(search, peer, REFUSAL_REMEMBERED_FOR);
	search->acquaintance.refusal = why == REASON_UPGRADING ? REASON_NONE : why;
}

static enum reason shortage(void)
{
	return space_has_room(MAILBOX_LARGEST) ? REASON_DESCRIPTORS : REASON_MEMORY;
}

static struct peer *known_peer(const struct ucred *who)
{
	for (struct peer *peer = peer_first(); peer && who->pid; peer = peer->next)
		if (discovery_takes_proof(peer) && (peer->admitted || peer->knocked) && peer->who.pid == who->pid &&
		    peer->who.uid == who->uid && !peer->deaf)
			return peer;
	return NULL;
}

/* Two processes may knock at each other at once. Returns our knock that is yet to be answered, if there is one. */
static struct peer *crossed_knock(const struct peer *peer)
{
	struct peer *known = peer->side == 1 ? known_peer(&peer->who) : NULL;

	return known && !known->admitted && peer->who.pid != sys(getpid) ? known : NULL;
}

bool discovery_admit(struct discovery *search, struct peer *peer, const struct message *seek, int *fd)
{
	if (peer->side == 1)
		proof_take(peer, fd, seek->to);
	if (!discovery_believes(search, peer, seek))
		return false;

	struct peer *ours = crossed_knock(peer);

	/* The knock of the process with the lower id stands. */
	if (ours && sys(getpid) < peer->who.pid)
		return false;
	if (ours) {
		lock(&ours->lock);
		peer_break(ours);
		unlock(&ours->lock);
	}
	if (peer_admit(peer))
		return true;
	search->blame = shortage();
	return false;
}

void discovery_blame(struct peer *peer, enum reason reason)
{
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct discovery *search = LIST_FIRST(&searches.buckets[i]); search;
		     search = LIST_NEXT(search, entry))
			if (may_speak_for_peer(peer, search))
				search->blame = search->meeting.blame = reason;
}

static void close_rendezvous(struct discovery *search)
{
	searches.rendezvous_count -= search->listener >= 0;
	local_drop_listener(&search->listener, &search->source);
	if (search->remote)
		remote_search_stop(search->remote);
	search->remote = NULL;
}

static bool is_stranger(struct discovery *search, const struct ucred *who)
{
	if (local_may_speak(who->uid, search->peer_uid))
		return false;
	search->blame = REASON_STRANGER;
	return true;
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
		if (is_stranger(search, &who))
			local_turn_away(&fd);
		else
			peer_open_local(fd, &who, 1);
	}
}

/* False when nobody listens. *found stays NULL if the channel cannot be had. */
static bool knock(struct discovery *search, struct peer **found)
{
	struct ucred who;
	int fd = local_knock(rendezvous_tuple(search), search->connector, &who);

	if (fd == -EMFILE)
		search->blame = REASON_DESCRIPTORS;
	if (fd < 0 || is_stranger(search, &who)) {
		foreign_hang_up(&fd);
		return false;
	}
	*found = known_peer(&who);
	if (*found)
		foreign_hang_up(&fd);
	else
		*found = peer_open_local(fd, &who, 0);
	if (!*found)
		search->blame = shortage();
	return true;
}

/* Streams that search at the same time each find the peer's process. */
static struct peer *keep_one_peer(const struct discovery *search, int fd, struct remote_session *session)
{
	for (struct peer *peer = peer_first(); peer; peer = peer->next) {
		if (peer_is_remote(peer) && remote_is_duplicate(session, peer->channel.session) &&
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

static void open_listener(struct discovery *search, uint64_t now)
{
	if (searches.rendezvous_count >= MOST_RENDEZVOUS)
		return;
	search->listener = local_listen(rendezvous_tuple(search), search->connector);
	if (search->listener >= 0 && loop_watch(search->listener, EPOLLIN, &search->source))
		hidden_close(&search->listener);
	search->opened_at = now;
	searches.rendezvous_count += search->listener >= 0;
}

static struct peer *acquaintance_of(const struct discovery *search, uint64_t now)
{
	const struct acquaintance *known = &search->acquaintance;

	for (struct peer *peer = now < known->until ? peer_first() : NULL; peer; peer = peer->next)
		if (peer == known->peer && peer->generation == known->generation && may_speak_for_peer(peer, search))
			return peer;
	return NULL;
}

/* Not even a hello takes another route than the connection. */
static enum reason look_on_network(struct discovery *search, int fd)
{
	enum reason obstacle =
		search->remote ? REASON_NONE : route_check_side(fd, &search->tuple, search->connector, 0);

	if (!obstacle && !search->remote)
		search->remote =
			remote_search_start(&search->tuple, search->connector, on_found, search, &search->blame);
	return obstacle;
}

static unsigned list_known_peers(const struct discovery *search, struct peer **peers)
{
	unsigned count = 0;

	for (struct peer *peer = peer_first(); peer && count < DISCOVERY_ASKS - 1; peer = peer->next)
		if (peer->admitted && may_speak_for_peer(peer, search))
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

/* Returns a peer that has just been found, if any. */
static struct peer *attend_rendezvous(struct discovery *search, uint64_t now)
{
	struct peer *found = NULL;

	if (search->listener < 0) {
		if (!knock(search, &found))
			open_listener(search, now);
	} else if (searches.rendezvous_count > MOST_RENDEZVOUS / 2 && now - search->opened_at > RENDEZVOUS_TURN) {
		close_rendezvous(search);
	}
	return found;
}

/* The end that connected may yet learn its SYN from a write. */
static bool may_still_meet(const struct discovery *search, enum reason unmet)
{
	return !unmet || (unmet == REASON_NO_PROOF && search->connector) || meeting_peer(&search->meeting);
}

/* Looks in the folder, and on the network too if there is a key: for another host, or for a proof without the SYN. */
static enum reason attempt_meeting(struct discovery *search, int fd, bool may_leave_host, uint64_t now, bool any_known)
{
	enum reason unmet = meeting_attempt(&search->meeting, now);
	enum reason hint = search->remote ? remote_search_reason(search->remote) : REASON_NO_PEER;

	if (hint != REASON_NO_PEER)
		search->blame = hint;
	else
		search->blame = unmet ?: search->meeting.blame ?: REASON_NOT_MET;
	if (!unmet && search->attempts <= MEETING_HEAD_START)
		return REASON_NONE;
	if (obstacle_to_other_host(search, may_leave_host || !unmet || unmet == REASON_NO_PROOF))
		return may_still_meet(search, unmet) ? REASON_NONE : unmet;
	if (!any_known || search->attempts > 2)
		look_on_network(search, fd);
	return REASON_NONE;
}

/* A stream whose peer could not be checked does not look for one. */
static enum reason obstacle_to_proof(void)
{
	int error = fdinfo_open();

	if (!error)
		return REASON_NONE;
	return sys_lacks_descriptors(error) ? REASON_DESCRIPTORS : REASON_NO_DIAG;
}

static enum reason attempt_other_host(struct discovery *search, int fd, bool early, uint64_t now, struct peer **peers)
{
	learn_syn(search);
	peers[0] = acquaintance_of(search, now);
	if (peers[0]) {
		if (search->blame == REASON_NO_PEER && search->acquaintance.refusal)
			search->blame = search->acquaintance.refusal;
		close_rendezvous(search);
		return REASON_NONE;
	}
	/* Most streams lead to a process that we know, so that gets a head start. */
	if (list_known_peers(search, peers) && early)
		return REASON_NONE;
	if (search->remote && search->blame != REASON_NO_PROOF)
		search->blame = remote_search_reason(search->remote);
	return look_on_network(search, fd);
}

enum reason discovery_attempt(struct discovery *search, const struct local_socket *ours, bool may_leave_host,
			      uint64_t now, struct peer *peers[DISCOVERY_ASKS + 1])
{
	bool early = search->attempts++ < 2;

	memset(peers, 0, (DISCOVERY_ASKS + 1) * sizeof(struct peer *));
	peer_spare_descriptors(now);

	enum reason obstacle = search->at_home ? REASON_NONE : local_check_home(ours, search->began);

	if (obstacle)
		return obstacle == REASON_UPGRADING ? REASON_NONE : obstacle;
	search->at_home = true;
	locate_peer(search);
	if (!search->local && !meeting_is_wanted() && !follow_redirection(search, ours)) {
		search->blame = REASON_NAT;
		return REASON_NONE;
	}
	if ((search->local || meeting_is_wanted()) && foreign_is_overwhelmed())
		return REASON_DESCRIPTORS;
	if (search->local && !search->peer_inode)
		return REASON_NONE;
	if (!search->local && meeting_is_wanted()) {
		learn_syn(search);
		meeting_learn_syn(&search->meeting, search->marks(search));

		unsigned known = list_known_peers(search, peers);

		/* A connection that has been proven to a peer needs no second proof, if the peer still has it. */
		if (early && meeting_peer(&search->meeting))
			return REASON_NONE;
		return attempt_meeting(search, ours->fd, may_leave_host, now, known);
	}
	if (!search->local)
		return obstacle_to_other_host(search, may_leave_host)
			       ?: attempt_other_host(search, ours->fd, early, now, peers);
	obstacle = obstacle_to_proof();
	if (obstacle)
		return obstacle;

	unsigned known = list_known_peers(search, peers);

	if (!known || !early)
		peers[known] = attend_rendezvous(search, now);
	return REASON_NONE;
}

enum deferral discovery_defer(struct discovery *search, struct peer *peer, const struct message *seek)
{
	if (!peer_is_remote(peer) || peer->apart || !(seek->flags & SEEK_MEETS) || !meeting_is_wanted())
		return DEFER_NOT;

	uint64_t now = clock_now();
	bool first = !search->deferred_at;

	if (first) {
		search->deferred_at = now;
		if (!search->meeting.proven_at)
			meeting_learn_session(&search->meeting, peer->channel.session, &search->tuple);
	}
	if (now - search->deferred_at > MEETING_PATIENCE) {
		peer->apart = !search->meeting.proven;
		return DEFER_NOT;
	}
	if (meeting_attempt(&search->meeting, now))
		return DEFER_NOT;
	return first ? DEFER_AND_ASK : DEFER;
}

static void on_met(struct meeting *meeting, struct peer *peer)
{
	search_of(meeting)->found(search_of(meeting), peer);
}

void discovery_begin(struct discovery *search, const struct tuple *tuple, bool connector,
		     void (*found)(struct discovery *, struct peer *))
{
	*search = (struct discovery){ .tuple = *tuple,
				      .sent_as = *tuple,
				      .connector = connector,
				      .found = found,
				      .meeting = search->meeting,
				      .shown = search->shown,
				      .vetting = search->vetting,
				      .acquaintance = search->acquaintance,
				      .listed = true,
				      .began = clock_now(),
				      .blame = REASON_NO_PEER,
				      .source.ready = on_knock,
				      .listener = -1 };
	LIST_INSERT_HEAD(bucket(tuple->local_port, tuple->peer_port), search, entry);
	if (meeting_is_wanted())
		meeting_begin(&search->meeting, connector, on_met);
}

void discovery_end(struct discovery *search)
{
	if (!search->listed)
		return;
	LIST_REMOVE(search, entry);
	search->listed = false;
	meeting_end(&search->meeting);
	close_rendezvous(search);
}

void discovery_forget(void)
{
	memset(&searches, 0, sizeof searches);
	meeting_forget();
}
