#include "rstream/peer/peer.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/anchor.h"
#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/log.h"
#include "rstream/base/pool.h"
#include "rstream/peer/foreign.h"
#include "rstream/peer/local.h"
#include "rstream/peer/mailbox.h"

/* More than an honest peer can have under way, so that its last word on each stream is heard before we act. */
enum { READ_BATCH = 4 * PEER_STREAMS };
/* Channels on this host. An honest process has one or two, and speaks as soon as it has knocked. */
enum { MOST_UNPROVEN = 32, MOST_FOR_PROCESS = 8, MOST_FOR_USER = 512 };

static const uint64_t UNUSED_LIFE = 2 * SECOND, UNPROVEN_LIFE = SECOND, SPARE_INTERVAL = 50 * MILLISECOND;

const struct peer_handlers *peer_handlers;
static struct peers {
	struct pool pool;
	struct peer *first;
	unsigned count;
	uint64_t spared_at;
	_Atomic bool retiring;
} peers = { .pool = POOL_OF(struct peer) };

static void unlink_peer(struct peer *peer)
{
	struct peer **at = &peers.first;

	while (*at && *at != peer)
		at = &(*at)->next;
	if (*at)
		*at = peer->next;
}

uint64_t peer_take_slot(struct peer *peer, void *owner)
{
	uint64_t handle = 0;

	lock(&peer->lock);
	uint32_t number = peer->first_free ? peer->first_free - 1 : peer->slots_used;

	if (peer->channel.fd >= 0 && number < PEER_STREAMS &&
	    pages_reserve(&peer->slots, &peer->slots_size, (number + 1) * sizeof(struct slot))) {
		struct slot *slot = &peer->slots[number];

		peer->first_free = slot->next_free;
		peer->slots_used = most(peer->slots_used, number + 1);
		peer->streams++;
		slot->owner = owner;
		slot->generation = slot->generation + 1 ?: 1;
		handle = (uint64_t)slot->generation << 32 | number;
	}
	unlock(&peer->lock);
	if (handle && loop_is_this_thread() && peers.first != peer) {
		unlink_peer(peer);
		peer->next = peers.first;
		peers.first = peer;
	}
	return handle;
}

/* Streams that follow one another do not wake the service thread each time. */
static void count_off(struct peer *peer)
{
	if (--peer->streams)
		return;
	peer->unused_since = clock_now();
	if (peers.retiring || peer->channel.fd < 0)
		loop_post(&peer->job);
	else
		peer_keep_time(peer);
}

void peer_release(struct peer *peer)
{
	lock(&peer->lock);
	count_off(peer);
	unlock(&peer->lock);
}

void peer_free_slot(struct peer *peer, uint64_t handle)
{
	uint32_t number = peer_slot_number(handle);

	lock(&peer->lock);
	peer->slots[number].owner = NULL;
	peer->slots[number].next_free = peer->first_free;
	peer->first_free = number + 1;
	count_off(peer);
	unlock(&peer->lock);
}

void *peer_find(struct peer *peer, uint64_t handle)
{
	uint32_t number = peer_slot_number(handle);

	lock(&peer->lock);
	void *owner = number < peer->slots_used ? peer->slots[number].owner : NULL;

	unlock(&peer->lock);
	return owner;
}

/* False when the channel has ended. */
static bool receive(struct peer *peer, unsigned limit)
{
	for (unsigned i = 0; i < limit || channel_has_read_ahead(&peer->channel); i++) {
		int fd = -1;
		long length = channel_receive(&peer->channel, &fd);
		bool understood = length > 0 && peer_handlers->hear(peer, &peer->channel.inbox.message, length, &fd);

		/* No honest peer makes us start a thread, so others have their turn first. */
		if (foreign_close(&fd) && understood)
			return !foreign_is_overwhelmed();
		peer->ignored |= !i && !length && peer->knocked && !peer->admitted;
		/* A peer that left messages unread shows as a reset first; its own are still queued. */
		if (understood || (length == -ECONNRESET && !peer_is_remote(peer)))
			continue;
		if (length != -EAGAIN)
			log_trace(NULL, "a control channel has ended: its last read gave %ld", length);
		return length == -EAGAIN;
	}
	return true;
}

static bool is_unproven_caller(const struct peer *peer)
{
	return !peer->admitted && peer->side == 1;
}

static void end(struct peer *peer)
{
	unlink_peer(peer);
	trunk_set_close(&peer->trunks);
	lock(&peer->lock);
	int fd = peer->channel.fd;

	peer->channel.fd = -1;
	proof_close(peer);
	requests_close(peer);
	unlock(&peer->lock);
	loop_unwatch(fd);
	loop_silence(&peer->source);
	if (peer_is_remote(peer) || peer->kept)
		hidden_close(&fd);
	else if (is_unproven_caller(peer))
		local_turn_away(&fd);
	else
		foreign_hang_up(&fd);
	peer_handlers->lose(peer);
	loop_post(&peer->job);
}

/* With no stream left, nobody rings the peer. */
static void close_doorbell(struct peer *peer, struct doorbell *doorbell)
{
	lock(&peer->lock);
	int theirs = doorbell->peer_fd;

	doorbell->peer_fd = -1;
	unlock(&peer->lock);
	foreign_close(&theirs);
}

static void destroy(struct peer *peer)
{
	loop_schedule(&peer->timer, NEVER);
	for (unsigned i = 0; i < PEER_DOORBELLS; i++)
		close_doorbell(peer, &peer->doorbells[i]);
	lock(&peer->lock);
	peer->generation++;
	mailbox_close(peer);
	pooled_links_close(peer);
	pages_put(peer->slots, peer->slots_size);
	peer->slots_used = 0;
	unlock(&peer->lock);
	channel_free(&peer->channel);
	pool_put(&peers.pool, peer);
	peers.count--;
}

/* A session's keys do not outlast its streams once the process has lost the key that they came from. */
static bool is_worth_keeping(struct peer *peer)
{
	return !peers.retiring && (!peer_is_remote(peer) || remote_is_current(peer->channel.session));
}

static void on_job(struct job *job)
{
	struct peer *peer = container_of(job, struct peer, job);

	proof_renew(peer);
	lock(&peer->lock);
	if (!peer->writing)
		peer_flush(peer);

	bool broken = peer->broken, unused = !peer->streams, flushed = !peer->writing;
	bool keeps_time = peer->keeps_time |= unused;

	unlock(&peer->lock);
	if (peer->channel.fd >= 0 && (broken || (unused && flushed && !is_worth_keeping(peer)))) {
		/* The peer's last words may still settle some streams. */
		receive(peer, READ_BATCH);
		end(peer);
	} else if (peer->channel.fd >= 0) {
		if (keeps_time && (unused || !peer->timer.slot))
			loop_schedule(&peer->timer, clock_now() + (peer->admitted ? UNUSED_LIFE : UNPROVEN_LIFE));
	} else if (unused && !job->posted) {
		destroy(peer);
	}
}

static void on_timer(struct timer *timer)
{
	struct peer *peer = container_of(timer, struct peer, timer);
	uint64_t now = clock_now(), due = NEVER;

	pooled_links_trim(peer, now - UNUSED_LIFE);

	bool awaited = now < peer->kept_until && is_worth_keeping(peer);

	lock(&peer->lock);
	if (!peer->streams && now < peer->unused_since + UNUSED_LIFE)
		due = peer->unused_since + UNUSED_LIFE;
	/* A stopped peer still needs what is queued, unless this process has to be rid of its thread. */
	else if (!peer->streams && !awaited && (!peer->writing || peers.retiring))
		peer_break(peer);
	else if ((!peer->streams && awaited) || (peer->pooled_links.idle && peer->channel.fd >= 0))
		due = now + UNUSED_LIFE;
	peer->keeps_time = due != NEVER;
	unlock(&peer->lock);
	loop_schedule(timer, due);
}

static void on_ready(struct source *source, uint32_t events)
{
	struct peer *peer = container_of(source, struct peer, source);

	if (events & EPOLLOUT) {
		lock(&peer->lock);
		peer_flush(peer);
		if (!peer->streams)
			loop_post(&peer->job);
		unlock(&peer->lock);
	}
	peer->receiving = true;
	if (!receive(peer, READ_BATCH))
		end(peer);
	peer->receiving = peer->silent = false;
}

static void tell_of_trunk(struct trunk_set *trunks, const struct message *message)
{
	peer_send(container_of(trunks, struct peer, trunks), message);
}

/* A peer that is only stopped answers the probes of its closed window. */
static uint64_t measure_silence(struct trunk_set *trunks)
{
	struct kernel_tcp_info info = anchor_info(container_of(trunks, struct peer, trunks)->channel.fd);

	return info.packets_out || info.probes ? most(info.last_ack_received, 1) * MILLISECOND : 0;
}

static struct peer *open_peer(int fd, struct remote_session *session, struct channel_keys *keys)
{
	struct peer *peer = pool_get(&peers.pool);

	if (!peer || loop_watch(fd, EPOLLIN, &peer->source)) {
		if (peer)
			pool_put(&peers.pool, peer);
		foreign_close(&fd);
		return NULL;
	}
	if (!peer->lock.rank)
		peer->lock.rank = RANK_PEER;
	lock(&peer->lock);
	memset(&peer->channel, 0, sizeof *peer - offsetof(struct peer, channel));
	peer->kind = session ? PEER_REMOTE : PEER_LOCAL;
	channel_open(&peer->channel, fd, session, keys);
	peer->proof.set = -1;
	peer->job.run = on_job;
	peer->trunks.tell = tell_of_trunk;
	peer->timer.fire = on_timer;
	peer->source.ready = on_ready;
	for (unsigned i = 0; i < PEER_DOORBELLS; i++)
		peer->doorbells[i] = (struct doorbell){ .fd = -1, .unsent = -1, .peer_fd = -1 };
	unlock(&peer->lock);
	peer->next = peers.first;
	peers.first = peer;
	peers.count++;
	loop_post(&peer->job);
	return peer;
}

/* The oldest goes, so that those who say nothing keep nobody out. */
static void make_room_for_caller(void)
{
	struct peer *oldest = NULL;
	unsigned callers = 0;

	for (struct peer *peer = peers.first; peer; peer = peer->next) {
		callers += is_unproven_caller(peer);
		oldest = is_unproven_caller(peer) ? peer : oldest;
	}
	if (oldest && callers >= MOST_UNPROVEN)
		end(oldest);
}

struct peer *peer_open_local(int fd, const struct ucred *who, int side)
{
	if (side == 1)
		make_room_for_caller();

	struct peer *peer = open_peer(fd, NULL, NULL);

	if (peer) {
		peer->who = *who;
		peer->side = side;
	}
	return peer;
}

/* A process that this PID namespace does not show has the number 0. */
static bool has_room_for(const struct ucred *who)
{
	unsigned of_process = 0, of_user = 0;

	for (const struct peer *peer = peers.first; peer; peer = peer->next) {
		if (!peer->admitted || peer_is_remote(peer))
			continue;
		of_process += who->pid && peer->who.pid == who->pid;
		of_user += peer->who.uid == who->uid;
	}
	return of_process < MOST_FOR_PROCESS && of_user < MOST_FOR_USER;
}

bool peer_admit(struct peer *peer)
{
	if (!has_room_for(&peer->who) || (peer->side == 0 && !mailbox_create(peer)))
		return false;
	peer->admitted = true;
	loop_post(&peer->job);
	return true;
}

struct peer *peer_open_remote(int fd, struct remote_session *session, const struct tuple *anchor)
{
	struct channel_keys *keys = channel_keys_make(session);
	struct peer *peer = keys ? open_peer(fd, session, keys) : NULL;

	if (!keys)
		hidden_close(&fd);
	if (!peer) {
		channel_keys_free(keys);
		remote_session_free(session);
		return NULL;
	}
	peer->trunks.keying.secret = &keys->for_trunks;

	struct tuple channel = { 0 };
	bool connector = remote_has_called(session);

	anchor_identify(fd, &channel);
	peer->client_port = connector ? channel.local_port : channel.peer_port;
	peer->signs = route_signs_of(fd, anchor, connector);
	peer->anchor = *anchor;
	peer->trunks.silence = measure_silence;
	peer->admitted = true;
	return peer;
}

struct peer *peer_first(void)
{
	return peers.first;
}

bool peer_none_left(void)
{
	return !peers.count;
}

void peer_spare_descriptors(uint64_t now)
{
	if (!hidden_are_scarce() || now < peers.spared_at + SPARE_INTERVAL)
		return;
	peers.spared_at = now;
	for (struct peer *peer = peers.first; peer; peer = peer->next)
		proof_spare(peer, now);
}

void peer_retire_all(bool at_once)
{
	peers.retiring = true;
	for (struct peer *peer = peers.first; peer; peer = peer->next) {
		lock(&peer->lock);
		peer->broken |= at_once;
		loop_post(&peer->job);
		unlock(&peer->lock);
	}
}

void peer_keep_all(void)
{
	peers.retiring = false;
}

void peer_forget_all(void)
{
	peers = (struct peers){ .pool = POOL_OF(struct peer) };
	request_peers = 0;
	pooled_links_forget();
}
