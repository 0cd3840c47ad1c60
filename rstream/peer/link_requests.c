#include "rstream/peer/link_requests.h"

#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/peer/peer.h"

_Static_assert(sizeof(struct request_table) <= MAILBOX_LARGEST, "it is mapped as a mailbox is");

_Atomic uint64_t request_peers;

/* Filled before its bit is set. The lists are for loads alone: a store needs the peer's lock and its own pointer. */
static struct {
	struct peer *_Atomic peer;
	const struct request_list *_Atomic ours, *_Atomic theirs;
} places[REQUEST_PEERS];

bool requests_are_allowed(void)
{
	return !settings.upgrade_after_named && !settings.upgrade_wait && !settings.require &&
	       settings.transport_count && settings.transports[0].path == PATH_SHM;
}

/* Who holds a socket in another network namespace takes a proof, which only the service thread can give. */
static bool may_have_table(const struct peer *peer)
{
	return requests_are_allowed() && peer->mailbox && peer->kind != PEER_MET && !peer->requests &&
	       request_peers != UINT64_MAX;
}

void requests_take(struct peer *peer, int fd)
{
	struct request_table *table = fd >= 0 && may_have_table(peer) ? shared_map(fd, sizeof *table) : NULL;

	if (!table)
		return;

	unsigned index = __builtin_ctzll(~request_peers);

	lock(&peer->lock);
	peer->requests = table;
	peer->request_index = index;
	unlock(&peer->lock);
	places[index].peer = peer;
	places[index].ours = &table->lists[peer->side];
	places[index].theirs = &table->lists[!peer->side];
	request_peers |= UINT64_C(1) << index;
}

void requests_create(struct peer *peer)
{
	if (peer->side != 1 || !may_have_table(peer))
		return;

	int fd = shared_create("fabsock-wishes", sizeof(struct request_table));

	if (fd >= 0 && peer_send_with(peer, &(struct message){ .type = MESSAGE_LINK_REQUESTS }, fd))
		requests_take(peer, fd);
	hidden_close(&fd);
}

void requests_close(struct peer *peer)
{
	check_held(&peer->lock);
	if (!peer->requests)
		return;
	request_peers &= ~(UINT64_C(1) << peer->request_index);
	shared_unmap(peer->requests);
	peer->requests = NULL;
}

/* Linux gives connections even ports first. */
static unsigned entry_index(uint32_t ports)
{
	return ((ports & UINT16_MAX) / 2 + ports % 2 * (REQUEST_ENTRIES / 2) + (ports >> 16)) % REQUEST_ENTRIES;
}

static uint64_t entry_of(uint32_t ports, uint32_t state)
{
	return (uint64_t)state << 32 | ports;
}

static bool replace(struct request_list *list, uint32_t ports, uint64_t expected, uint64_t entry)
{
	return atomic_compare_exchange_strong(&list->entries[entry_index(ports)], &expected, entry);
}

/* The peer that has this place now, locked, or NULL. */
static struct peer *lock_place(unsigned index)
{
	struct peer *peer = places[index].peer;

	lock(&peer->lock);
	if (peer->requests && peer->request_index == index)
		return peer;
	unlock(&peer->lock);
	return NULL;
}

static bool post(unsigned index, uint32_t ports)
{
	struct peer *peer = places[index].ours->entries[entry_index(ports)] ? NULL : lock_place(index);

	if (!peer)
		return false;

	struct request_list *list = &peer->requests->lists[peer->side];
	bool posted = replace(list, ports, 0, entry_of(ports, REQUEST_UNPROVEN));

	list->count += posted;
	unlock(&peer->lock);
	return posted;
}

uint64_t requests_post(uint64_t peers, uint32_t ports)
{
	uint64_t posted = 0;

	for (; peers; peers &= peers - 1)
		if (post(__builtin_ctzll(peers), ports))
			posted |= peers & -peers;
	return posted;
}

static bool is_waiting(const struct request_list *list, uint32_t ports)
{
	uint64_t entry = list->entries[entry_index(ports)];

	return entry == entry_of(ports, REQUEST_OPEN) || entry == entry_of(ports, REQUEST_UNPROVEN);
}

uint64_t requests_settled(uint64_t peers, uint32_t ports)
{
	uint64_t settled = 0;

	for (; peers; peers &= peers - 1)
		if (!is_waiting(places[__builtin_ctzll(peers)].ours, ports))
			settled |= peers & -peers;
	return settled;
}

bool requests_is_challenged(unsigned index, uint32_t ports)
{
	return places[index].ours->entries[entry_index(ports)] == entry_of(ports, REQUEST_CHALLENGED);
}

void requests_prove(unsigned index, uint32_t ports, struct proof_entry *shown, int socket)
{
	struct peer *peer = places[index].peer;

	if (!proof_show(shown, peer, socket, requests_is_challenged(index, ports)) || !(peer = lock_place(index)))
		return;

	struct request_list *list = &peer->requests->lists[peer->side];

	if (!replace(list, ports, entry_of(ports, REQUEST_UNPROVEN), entry_of(ports, REQUEST_OPEN)))
		replace(list, ports, entry_of(ports, REQUEST_CHALLENGED), entry_of(ports, REQUEST_OPEN));
	unlock(&peer->lock);
}

struct peer *requests_clear(unsigned index, uint32_t ports, uint32_t *pooled)
{
	struct peer *peer = lock_place(index);

	if (!peer)
		return NULL;

	struct request_list *list = &peer->requests->lists[peer->side];
	_Atomic uint64_t *entry = &list->entries[entry_index(ports)];
	uint32_t state = (uint32_t)*entry == ports ? atomic_exchange(entry, 0) >> 32 : 0;
	bool answered = state >= REQUEST_ANSWERED && peer_hold(peer);

	list->count -= state != 0;
	unlock(&peer->lock);
	*pooled = state - REQUEST_ANSWERED;
	return answered ? peer : NULL;
}

bool requests_are_waiting(void)
{
	for (uint64_t peers = request_peers; peers; peers &= peers - 1)
		if (places[__builtin_ctzll(peers)].theirs->count)
			return true;
	return false;
}

/* A process with two channels asks on both, and shows its socket on one at a time. */
int requests_find(uint32_t ports)
{
	int unproven = -1;
	bool awaited = false;

	for (uint64_t peers = request_peers; peers; peers &= peers - 1) {
		int index = __builtin_ctzll(peers);
		uint64_t entry = places[index].theirs->entries[entry_index(ports)];

		if (entry == entry_of(ports, REQUEST_OPEN))
			return index;
		unproven = entry == entry_of(ports, REQUEST_UNPROVEN) ? index : unproven;
		awaited |= entry == entry_of(ports, REQUEST_CHALLENGED);
	}
	return awaited ? -1 : unproven;
}

struct peer *requests_hold_peer(unsigned index)
{
	struct peer *peer = lock_place(index);

	if (!peer)
		return NULL;

	bool held = peer_hold(peer);

	unlock(&peer->lock);
	return held ? peer : NULL;
}

bool requests_challenge(struct peer *peer, uint32_t ports, uint32_t state)
{
	lock(&peer->lock);
	bool challenged = peer->requests && replace(&peer->requests->lists[!peer->side], ports, entry_of(ports, state),
						    entry_of(ports, REQUEST_CHALLENGED));

	unlock(&peer->lock);
	return challenged;
}

bool requests_answer(struct peer *peer, uint32_t ports, uint32_t pooled)
{
	check_held(&peer->lock);
	return peer->requests && replace(&peer->requests->lists[!peer->side], ports, entry_of(ports, REQUEST_OPEN),
					 entry_of(ports, REQUEST_ANSWERED + pooled));
}

bool requests_revoke(struct peer *peer, uint32_t ports, uint32_t pooled)
{
	check_held(&peer->lock);
	return peer->requests && replace(&peer->requests->lists[!peer->side], ports,
					 entry_of(ports, REQUEST_ANSWERED + pooled), entry_of(ports, REQUEST_REVOKED));
}
