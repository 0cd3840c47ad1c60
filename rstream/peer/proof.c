#include "rstream/peer/proof.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/peer/fdinfo.h"
#include "rstream/peer/foreign.h"
#include "rstream/peer/local.h"
#include "rstream/peer/peer.h"

/* Each reading costs time for every entry, so few stand there that nobody waits for. */
enum { MOST_UNASKED = 32, MOST_SHOWN = 1024, SHORT_TEXT = 16 << 10, REST_FACTOR = 16 };

static const uint64_t SPARE_AFTER = 250 * MILLISECOND, RENEW_AFTER = 10 * MILLISECOND;

/* Until then no new set is read, after one that was larger than any honest peer's. */
static _Atomic uint64_t welcome_from;

static uint64_t token_of(const struct proof *proof, int side)
{
	return proof->token | (uint64_t)side << 63;
}

static bool enter(struct peer *peer, int socket)
{
	struct epoll_event event = { .data.u64 = token_of(&peer->proof, peer->side) };

	return !sys(epoll_ctl, peer->proof.set, EPOLL_CTL_ADD, socket, &event);
}

/* The token that this channel would have if our end had knocked, or 0. */
static uint64_t identify_channel(struct peer *peer)
{
	struct stat socket;
	uint32_t name;

	if (!local_channel_name(peer->channel.fd, peer->side == 0, &name) || sys(fstat, peer->channel.fd, &socket))
		return 0;
	peer->proof.socket_device = minor(socket.st_dev);
	return (uint64_t)name << 32 | (uint32_t)socket.st_ino;
}

bool proof_create(struct peer *peer)
{
	lock(&peer->lock);
	peer->proof.token = identify_channel(peer);
	peer->proof.used_at = clock_now();
	peer->proof.set = HIDDEN(sys(epoll_create1, EPOLL_CLOEXEC));

	bool made = peer->proof.token && enter(peer, peer->channel.fd);

	unlock(&peer->lock);
	return made;
}

void proof_close(struct peer *peer)
{
	check_held(&peer->lock);
	fdinfo_drop(peer->proof.set);
	foreign_close(&peer->proof.set);
	pages_put(peer->proof.seen, peer->proof.seen_size);
	peer->proof.seen = NULL;
	peer->proof.seen_count = peer->proof.seen_size = 0;
	peer->proof.shown = 0;
	peer->proof.edition++;
	peer->proof.spared = peer->admitted;
	peer->proof.wanted = false;
}

/* With the peer's lock. */
static void want_new_set(struct peer *peer)
{
	if (peer->proof.wanted || peer->channel.fd < 0 || clock_now() < peer->proof.renewed_at + RENEW_AFTER)
		return;
	peer->proof.wanted = true;
	loop_post(&peer->job);
}

static void note_use(struct peer *peer)
{
	peer->proof.used_at = clock_now();
	if (peer->proof.spared)
		want_new_set(peer);
}

static bool is_current(const struct proof_entry *entry)
{
	return entry->generation == entry->peer->generation && entry->edition == entry->peer->proof.edition;
}

bool proof_show(struct proof_entry *entry, struct peer *peer, int socket, bool asked)
{
	if (entry->peer == peer && is_current(entry))
		return true;
	if (entry->peer && entry->peer != peer && !asked)
		return false;
	proof_withdraw(entry, socket);
	lock(&peer->lock);
	if (asked)
		note_use(peer);

	bool shown =
		peer->proof.set >= 0 && peer->proof.shown < (asked ? MOST_SHOWN : MOST_UNASKED) && enter(peer, socket);

	if (shown) {
		*entry = (struct proof_entry){ peer, peer->generation, peer->proof.edition, socket };
		peer->proof.shown++;
	}
	unlock(&peer->lock);
	return shown;
}

/* An entry that was made by another descriptor cannot be named any more, and goes when the socket does. */
void proof_withdraw(struct proof_entry *entry, int socket)
{
	struct peer *peer = entry->peer;

	if (!peer)
		return;
	lock(&peer->lock);
	if (is_current(entry) && peer->proof.set >= 0) {
		if (socket == entry->fd)
			sys(epoll_ctl, peer->proof.set, EPOLL_CTL_DEL, socket, NULL);
		peer->proof.shown--;
	}
	unlock(&peer->lock);
	entry->peer = NULL;
}

/* The hexadecimal number behind the next such label. *at moves past it, or becomes NULL. */
static uint64_t next_field(char **at, const char *label)
{
	*at = *at ? strstr(*at, label) : NULL;
	return *at ? strtoull(*at + strlen(label), at, 16) : 0;
}

/* A line is "tfd: 5 events: 18 data: TOKEN  pos:0 ino:INODE sdev:DEVICE". */
static void note_entries(void *context, char *text)
{
	struct peer *peer = context;
	struct proof *proof = &peer->proof;

	for (char *at = text; at;) {
		uint64_t token = next_field(&at, " data:"), inode = next_field(&at, " ino:");
		uint64_t device = next_field(&at, " sdev:");

		if (at && token == token_of(proof, !peer->side) && device == proof->socket_device &&
		    pages_reserve(&proof->seen, &proof->seen_size, (proof->seen_count + 1) * sizeof *proof->seen))
			proof->seen[proof->seen_count++] = inode;
	}
}

static bool has_seen(const struct proof *proof, uint64_t inode)
{
	for (size_t i = 0; i < proof->seen_count; i++)
		if (proof->seen[i] == inode)
			return true;
	return false;
}

/* A peer that has us read a long set in vain gets only a small share of our time, and with an overlong one no more. */
static void read_set(struct peer *peer, uint64_t inode)
{
	struct proof *proof = &peer->proof;
	uint64_t began = clock_now();

	if (proof->set < 0 || began < proof->rested_at)
		return;
	proof->seen_count = 0;

	size_t length = fdinfo_read(proof->set, note_entries, peer);

	if (length < SHORT_TEXT || (length < FDINFO_LONGEST && has_seen(proof, inode)))
		return;
	proof->rested_at = began + REST_FACTOR * (clock_now() - began);
	if (length < FDINFO_LONGEST)
		return;
	welcome_from = proof->rested_at;
	proof->rested_at = NEVER;
	peer_break(peer);
}

bool proof_check(struct peer *peer, uint64_t inode)
{
	lock(&peer->lock);
	note_use(peer);
	if (!has_seen(&peer->proof, inode))
		read_set(peer, inode);

	bool seen = has_seen(&peer->proof, inode);

	unlock(&peer->lock);
	return seen;
}

/* The name is this channel's only while the socket that was bound to it is open, and so still in the set. */
void proof_take(struct peer *peer, int *fd, uint64_t token)
{
	if (clock_now() < welcome_from || !foreign_is_epoll_set(*fd))
		return;
	lock(&peer->lock);
	uint64_t ours = identify_channel(peer);

	peer->proof.token = token;
	peer->proof.set = *fd;
	peer->proof.spared = false;
	peer->proof.used_at = clock_now();
	*fd = -1;
	if (ours && ours >> 32 == token >> 32)
		read_set(peer, (uint32_t)token);
	if (!has_seen(&peer->proof, (uint32_t)token))
		proof_close(peer);
	unlock(&peer->lock);
}

void proof_spare(struct peer *peer, uint64_t now)
{
	lock(&peer->lock);
	if (peer->admitted && peer->proof.set >= 0 && now > peer->proof.used_at + SPARE_AFTER)
		proof_close(peer);
	unlock(&peer->lock);
}

/* Whatever fails here is tried again when a stream next needs the set. */
void proof_renew(struct peer *peer)
{
	struct message message = { .type = MESSAGE_PROOFS, .bytes = { 0 } };

	lock(&peer->lock);
	bool wanted = peer->proof.wanted && !peer->writing;

	peer->proof.wanted = false;
	if (wanted) {
		proof_close(peer);
		peer->proof.renewed_at = clock_now();
	}
	unlock(&peer->lock);
	if (!wanted)
		return;
	if (peer->side == 1) {
		peer_send(peer, &message);
		return;
	}

	bool made = proof_create(peer);

	message.to = peer->proof.token;
	made = made && peer_send_with(peer, &message, peer->proof.set);
	lock(&peer->lock);
	if (made)
		peer->proof.spared = false;
	else
		proof_close(peer);
	unlock(&peer->lock);
}

void proof_hear(struct peer *peer, int *fd, uint64_t token)
{
	lock(&peer->lock);
	if (peer->side == 0)
		want_new_set(peer);
	else
		proof_close(peer);
	unlock(&peer->lock);
	if (peer->side == 1)
		proof_take(peer, fd, token);
}
