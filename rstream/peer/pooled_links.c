#include "rstream/peer/pooled_links.h"

#include <string.h>

#include "rstream/base/clock.h"
#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/shared.h"
#include "rstream/link/budget.h"
#include "rstream/peer/peer.h"

/* With so many that the peer has yet to map or to let go of, another would not help. */
enum { MOST_AWAITED = 32 };
/* Of each kind, for all peers together. The program needs mappings too, and may have only 65,530. */
enum { MOST_MAPPED = 8192 };

_Static_assert(sizeof(struct shm_header) <= POOLED_HEADER_AT &&
		       POOLED_HEADER_AT + sizeof(struct pooled_header) <= POOLED_FIRST_RING_AT,
	       "this header lies behind the link's own");

static struct mapped_pooled_links {
	struct pool pool;
	_Atomic uint64_t count[2], bytes[2]; /* our own, and the borrowed */
} mapped = { .pool = POOL_OF(struct pooled_link) };

static void count_off(bool borrowed, uint32_t window)
{
	mapped.count[borrowed]--;
	mapped.bytes[borrowed] -= shm_size(window);
}

static struct pooled_link *map(struct peer *peer, int fd, uint32_t window, bool borrowed)
{
	mapped.count[borrowed]++;
	mapped.bytes[borrowed] += shm_size(window);

	bool fits = mapped.count[borrowed] <= MOST_MAPPED && mapped.bytes[borrowed] <= settings.memory;
	struct pooled_link *pooled = fd >= 0 && fits ? pool_get(&mapped.pool) : NULL;
	char *memory = pooled ? shared_map_rings(fd, shm_size(window)) : NULL;

	if (!memory) {
		if (pooled)
			pool_put(&mapped.pool, pooled);
		count_off(borrowed, window);
		return NULL;
	}
	*pooled = (struct pooled_link){ .header = (struct pooled_header *)(memory + POOLED_HEADER_AT),
					.memory = memory,
					.peer = peer,
					.generation = peer->generation,
					.window = window,
					.borrowed = borrowed };
	return pooled;
}

static void unmap(struct pooled_link *pooled)
{
	shared_unmap_rings(pooled->memory, shm_size(pooled->window));
	count_off(pooled->borrowed, pooled->window);
	pool_put(&mapped.pool, pooled);
}

static struct pooled_link *find(const struct pooled_table *table, uint32_t number)
{
	return number < table->end ? table->by_number[number] : NULL;
}

static bool enter(struct pooled_table *table, struct pooled_link *pooled, uint32_t number)
{
	if (number >= PEER_STREAMS ||
	    !pages_reserve(&table->by_number, &table->size, (number + 1) * sizeof(struct pooled_link *)))
		return false;
	pooled->number = number;
	table->by_number[number] = pooled;
	table->end = most(table->end, number + 1);
	return true;
}

static void strike(struct pooled_table *table, uint32_t number)
{
	table->by_number[number] = NULL;
	table->lowest_free = least(table->lowest_free, number);
}

static void shelve(struct peer *peer, struct pooled_link *pooled)
{
	pooled->idle_since = clock_now();
	pooled->next_idle = peer->pooled_links.idle;
	peer->pooled_links.idle = pooled;
	peer_keep_time(peer);
}

static void give_back(struct shm_link *shm, void *memory)
{
	struct pooled_link *pooled = container_of(shm, struct pooled_link, shm);
	struct peer *peer = pooled->peer;

	(void)memory;
	lock(&peer->lock);
	bool kept = peer->generation == pooled->generation;

	if (kept) {
		pooled->in_use = false;
		if (pooled->borrowed || !pooled->ports || requests_revoke(peer, pooled->ports, pooled->number))
			pooled->header->is_free = true;
		if (!pooled->borrowed)
			shelve(peer, pooled);
	}
	unlock(&peer->lock);
	if (!kept)
		unmap(pooled);
}

static bool open_link(struct pooled_link *pooled, int side)
{
	bool is_sound = shm_open_link(&pooled->shm, pooled->memory, pooled->window, side);

	shm_tuck_first_ring(&pooled->shm, pooled->memory, POOLED_FIRST_RING_AT, side);
	pooled->shm.dispose = give_back;
	return is_sound;
}

static bool enter_own(struct peer *peer, struct pooled_link *pooled)
{
	struct pooled_table *table = &peer->pooled_links.own;

	lock(&peer->lock);
	while (find(table, table->lowest_free))
		table->lowest_free++;

	bool entered = enter(table, pooled, table->lowest_free);

	unlock(&peer->lock);
	return entered;
}

static void add(struct peer *peer, uint32_t window)
{
	int fd = shared_create("fabsock-rings", shm_size(window));
	struct pooled_link *pooled = map(peer, fd, window, false);
	bool sent = false;

	if (pooled && enter_own(peer, pooled)) {
		sent = peer_send_with(
			peer, &(struct message){ .type = MESSAGE_POOLED, .number = pooled->number, .from = window },
			fd);
		lock(&peer->lock);
		if (sent)
			shelve(peer, pooled);
		else
			strike(&peer->pooled_links.own, pooled->number);
		unlock(&peer->lock);
	}
	if (pooled && !sent)
		unmap(pooled);
	hidden_close(&fd);
}

static struct pooled_link *take_idle(struct peer *peer, bool *may_add)
{
	struct pooled_link **at = &peer->pooled_links.idle;
	unsigned awaited = 0;

	lock(&peer->lock);
	for (; *at && awaited < MOST_AWAITED && !(*at)->header->is_free; at = &(*at)->next_idle)
		awaited++;

	struct pooled_link *pooled = awaited < MOST_AWAITED ? *at : NULL;

	if (pooled) {
		*at = pooled->next_idle;
		pooled->in_use = true;
	}
	*may_add = awaited < MOST_AWAITED && peer->requests && !peer->requests->lists[!peer->side].is_full;
	unlock(&peer->lock);
	return pooled;
}

struct pooled_link *pooled_links_lend(struct peer *peer, uint32_t window)
{
	bool may_add;

	if (!budget_take(shm_size(window)))
		return NULL;

	struct pooled_link *pooled = take_idle(peer, &may_add);

	if (!pooled) {
		budget_give(shm_size(window));
		if (may_add)
			add(peer, window);
		return NULL;
	}
	pooled->ports = 0;
	pooled->header->is_free = false;
	store_relaxed(&pooled->header->handles[1], 0);
	store_relaxed(&pooled->header->deferred[1], false);
	shm_wipe(pooled->memory);
	open_link(pooled, 0);
	return pooled;
}

bool pooled_links_answer(struct pooled_link *pooled, uint32_t ports)
{
	lock(&pooled->peer->lock);
	if (requests_answer(pooled->peer, ports, pooled->number))
		pooled->ports = ports;
	unlock(&pooled->peer->lock);
	return pooled->ports;
}

struct pooled_link *pooled_links_borrow(struct peer *peer, uint32_t number, uint64_t *lender)
{
	lock(&peer->lock);
	struct pooled_link *pooled = find(&peer->pooled_links.borrowed, number);
	bool is_idle = pooled && !pooled->in_use;

	if (is_idle)
		pooled->in_use = true;
	unlock(&peer->lock);
	*lender = is_idle ? pooled->header->handles[0] : 0;
	if (!is_idle)
		return NULL;
	if (open_link(pooled, 1) && *lender && budget_take(shm_size(pooled->window)))
		return pooled;
	give_back(&pooled->shm, pooled->memory);
	return NULL;
}

static bool take_new(struct peer *peer, const struct message *message, int fd)
{
	if (!link_is_window(message->from))
		return false;

	struct pooled_link *pooled = peer->requests ? map(peer, fd, message->from, true) : NULL;

	lock(&peer->lock);
	bool is_new = !find(&peer->pooled_links.borrowed, message->number);
	bool entered = pooled && is_new && enter(&peer->pooled_links.borrowed, pooled, message->number);

	if (entered)
		pooled->header->is_free = true;
	else if (peer->requests)
		peer->requests->lists[peer->side].is_full = true;
	unlock(&peer->lock);
	if (pooled && !entered)
		unmap(pooled);
	return is_new;
}

static bool drop_borrowed(struct peer *peer, uint32_t number)
{
	lock(&peer->lock);
	struct pooled_link *pooled = find(&peer->pooled_links.borrowed, number);
	bool is_idle = pooled && !pooled->in_use;

	if (is_idle)
		strike(&peer->pooled_links.borrowed, number);
	if (is_idle && peer->requests)
		peer->requests->lists[peer->side].is_full = false;
	unlock(&peer->lock);
	if (is_idle)
		unmap(pooled);
	return is_idle;
}

bool pooled_links_hear(struct peer *peer, const struct message *message, int fd)
{
	return message->type == MESSAGE_POOLED ? take_new(peer, message, fd) : drop_borrowed(peer, message->number);
}

void pooled_links_trim(struct peer *peer, uint64_t before)
{
	struct pooled_link *old = NULL;

	lock(&peer->lock);
	for (struct pooled_link **at = &peer->pooled_links.idle, *pooled; (pooled = *at);) {
		if (pooled->idle_since < before && pooled->header->is_free) {
			*at = pooled->next_idle;
			pooled->next_idle = old;
			old = pooled;
		} else {
			at = &pooled->next_idle;
		}
	}
	unlock(&peer->lock);
	for (struct pooled_link *next; old; old = next) {
		next = old->next_idle;
		/* Its number is free only once the message is ahead of any that gives it out again. */
		peer_send(peer,
			  &(struct message){ .type = MESSAGE_POOLED_GONE, .number = old->number, .bytes = { 0 } });
		lock(&peer->lock);
		strike(&peer->pooled_links.own, old->number);
		unlock(&peer->lock);
		unmap(old);
	}
}

/* A link may outlive its peer. It is unmapped when it is given back. */
static void close_table(struct pooled_table *table)
{
	for (uint32_t number = 0; number < table->end; number++)
		if (table->by_number[number] && !table->by_number[number]->in_use)
			unmap(table->by_number[number]);
	pages_put(table->by_number, table->size);
}

void pooled_links_close(struct peer *peer)
{
	check_held(&peer->lock);
	close_table(&peer->pooled_links.own);
	close_table(&peer->pooled_links.borrowed);
	peer->pooled_links = (struct pooled_links){ 0 };
}

void pooled_links_forget(void)
{
	mapped = (struct mapped_pooled_links){ .pool = POOL_OF(struct pooled_link) };
}
