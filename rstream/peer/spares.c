#include "rstream/peer/spares.h"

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

_Static_assert(sizeof(struct shm_header) <= SPARE_LABEL_AT &&
		       SPARE_LABEL_AT + sizeof(struct spare_label) <= SPARE_FIRST_RING_AT,
	       "the label lies behind the link's own header");

static struct mapped_spares {
	struct pool pool;
	_Atomic uint64_t count[2], bytes[2]; /* our own, and the borrowed */
} mapped = { .pool = POOL_OF(struct spare_link) };

static void count_off(bool borrowed, uint32_t window)
{
	mapped.count[borrowed]--;
	mapped.bytes[borrowed] -= shm_size(window);
}

static struct spare_link *map(struct peer *peer, int fd, uint32_t window, bool borrowed)
{
	mapped.count[borrowed]++;
	mapped.bytes[borrowed] += shm_size(window);

	bool fits = mapped.count[borrowed] <= MOST_MAPPED && mapped.bytes[borrowed] <= settings.memory;
	struct spare_link *spare = fd >= 0 && fits ? pool_get(&mapped.pool) : NULL;
	char *memory = spare ? shared_map_rings(fd, shm_size(window)) : NULL;

	if (!memory) {
		if (spare)
			pool_put(&mapped.pool, spare);
		count_off(borrowed, window);
		return NULL;
	}
	*spare = (struct spare_link){ .label = (struct spare_label *)(memory + SPARE_LABEL_AT),
				      .memory = memory,
				      .peer = peer,
				      .generation = peer->generation,
				      .window = window,
				      .borrowed = borrowed };
	return spare;
}

static void unmap(struct spare_link *spare)
{
	shared_unmap_rings(spare->memory, shm_size(spare->window));
	count_off(spare->borrowed, spare->window);
	pool_put(&mapped.pool, spare);
}

static struct spare_link *find(const struct spare_table *table, uint32_t number)
{
	return number < table->end ? table->by_number[number] : NULL;
}

static bool enter(struct spare_table *table, struct spare_link *spare, uint32_t number)
{
	if (number >= PEER_STREAMS ||
	    !pages_reserve(&table->by_number, &table->size, (number + 1) * sizeof(struct spare_link *)))
		return false;
	spare->number = number;
	table->by_number[number] = spare;
	table->end = most(table->end, number + 1);
	return true;
}

static void strike(struct spare_table *table, uint32_t number)
{
	table->by_number[number] = NULL;
	table->lowest_free = least(table->lowest_free, number);
}

static void shelve(struct peer *peer, struct spare_link *spare)
{
	spare->idle_since = clock_now();
	spare->next_idle = peer->spares.idle;
	peer->spares.idle = spare;
	peer_keep_time(peer);
}

static void give_back(struct shm_link *shm, void *memory)
{
	struct spare_link *spare = container_of(shm, struct spare_link, shm);
	struct peer *peer = spare->peer;

	(void)memory;
	lock(&peer->lock);
	bool kept = peer->generation == spare->generation;

	if (kept) {
		spare->in_use = false;
		if (spare->borrowed || !spare->ports || requests_revoke(peer, spare->ports, spare->number))
			spare->label->is_free = true;
		if (!spare->borrowed)
			shelve(peer, spare);
	}
	unlock(&peer->lock);
	if (!kept)
		unmap(spare);
}

static bool open_link(struct spare_link *spare, int side)
{
	bool is_sound = shm_open_link(&spare->shm, spare->memory, spare->window, side);

	shm_tuck_first_ring(&spare->shm, spare->memory, SPARE_FIRST_RING_AT, side);
	spare->shm.dispose = give_back;
	return is_sound;
}

static bool enter_own(struct peer *peer, struct spare_link *spare)
{
	struct spare_table *table = &peer->spares.own;

	lock(&peer->lock);
	while (find(table, table->lowest_free))
		table->lowest_free++;

	bool entered = enter(table, spare, table->lowest_free);

	unlock(&peer->lock);
	return entered;
}

static void add(struct peer *peer, uint32_t window)
{
	int fd = shared_create("fabsock-rings", shm_size(window));
	struct spare_link *spare = map(peer, fd, window, false);
	bool sent = false;

	if (spare && enter_own(peer, spare)) {
		sent = peer_send_with(
			peer, &(struct message){ .type = MESSAGE_SPARE, .number = spare->number, .from = window }, fd);
		lock(&peer->lock);
		if (sent)
			shelve(peer, spare);
		else
			strike(&peer->spares.own, spare->number);
		unlock(&peer->lock);
	}
	if (spare && !sent)
		unmap(spare);
	hidden_close(&fd);
}

static struct spare_link *take_idle(struct peer *peer, bool *may_add)
{
	struct spare_link **at = &peer->spares.idle;
	unsigned awaited = 0;

	lock(&peer->lock);
	for (; *at && awaited < MOST_AWAITED && !(*at)->label->is_free; at = &(*at)->next_idle)
		awaited++;

	struct spare_link *spare = awaited < MOST_AWAITED ? *at : NULL;

	if (spare) {
		*at = spare->next_idle;
		spare->in_use = true;
	}
	*may_add = awaited < MOST_AWAITED && peer->requests && !peer->requests->lists[!peer->side].is_full;
	unlock(&peer->lock);
	return spare;
}

struct spare_link *spares_lend(struct peer *peer, uint32_t window)
{
	bool may_add;

	if (!budget_take(shm_size(window)))
		return NULL;

	struct spare_link *spare = take_idle(peer, &may_add);

	if (!spare) {
		budget_give(shm_size(window));
		if (may_add)
			add(peer, window);
		return NULL;
	}
	spare->ports = 0;
	spare->label->is_free = false;
	store_relaxed(&spare->label->handles[1], 0);
	store_relaxed(&spare->label->deferred[1], false);
	shm_wipe(spare->memory);
	open_link(spare, 0);
	return spare;
}

bool spares_answer(struct spare_link *spare, uint32_t ports)
{
	lock(&spare->peer->lock);
	if (requests_answer(spare->peer, ports, spare->number))
		spare->ports = ports;
	unlock(&spare->peer->lock);
	return spare->ports;
}

struct spare_link *spares_borrow(struct peer *peer, uint32_t number, uint64_t *lender)
{
	lock(&peer->lock);
	struct spare_link *spare = find(&peer->spares.borrowed, number);
	bool is_idle = spare && !spare->in_use;

	if (is_idle)
		spare->in_use = true;
	unlock(&peer->lock);
	*lender = is_idle ? spare->label->handles[0] : 0;
	if (!is_idle)
		return NULL;
	if (open_link(spare, 1) && *lender && budget_take(shm_size(spare->window)))
		return spare;
	give_back(&spare->shm, spare->memory);
	return NULL;
}

static bool take_new(struct peer *peer, const struct message *message, int fd)
{
	if (!link_is_window(message->from))
		return false;

	struct spare_link *spare = peer->requests ? map(peer, fd, message->from, true) : NULL;

	lock(&peer->lock);
	bool is_new = !find(&peer->spares.borrowed, message->number);
	bool entered = spare && is_new && enter(&peer->spares.borrowed, spare, message->number);

	if (entered)
		spare->label->is_free = true;
	else if (peer->requests)
		peer->requests->lists[peer->side].is_full = true;
	unlock(&peer->lock);
	if (spare && !entered)
		unmap(spare);
	return is_new;
}

static bool drop_borrowed(struct peer *peer, uint32_t number)
{
	lock(&peer->lock);
	struct spare_link *spare = find(&peer->spares.borrowed, number);
	bool is_idle = spare && !spare->in_use;

	if (is_idle)
		strike(&peer->spares.borrowed, number);
	if (is_idle && peer->requests)
		peer->requests->lists[peer->side].is_full = false;
	unlock(&peer->lock);
	if (is_idle)
		unmap(spare);
	return is_idle;
}

bool spares_hear(struct peer *peer, const struct message *message, int fd)
{
	return message->type == MESSAGE_SPARE ? take_new(peer, message, fd) : drop_borrowed(peer, message->number);
}

void spares_trim(struct peer *peer, uint64_t before)
{
	struct spare_link *old = NULL;

	lock(&peer->lock);
	for (struct spare_link **at = &peer->spares.idle, *spare; (spare = *at);) {
		if (spare->idle_since < before && spare->label->is_free) {
			*at = spare->next_idle;
			spare->next_idle = old;
			old = spare;
		} else {
			at = &spare->next_idle;
		}
	}
	unlock(&peer->lock);
	for (struct spare_link *next; old; old = next) {
		next = old->next_idle;
		/* Its number is free only once the message is ahead of any that gives it out again. */
		peer_send(peer, &(struct message){ .type = MESSAGE_SPARE_GONE, .number = old->number, .bytes = { 0 } });
		lock(&peer->lock);
		strike(&peer->spares.own, old->number);
		unlock(&peer->lock);
		unmap(old);
	}
}

/* A link may outlive its peer. It is unmapped when it is given back. */
static void close_table(struct spare_table *table)
{
	for (uint32_t number = 0; number < table->end; number++)
		if (table->by_number[number] && !table->by_number[number]->in_use)
			unmap(table->by_number[number]);
	pages_put(table->by_number, table->size);
}

void spares_close(struct peer *peer)
{
	check_held(&peer->lock);
	close_table(&peer->spares.own);
	close_table(&peer->spares.borrowed);
	peer->spares = (struct spares){ 0 };
}

void spares_forget(void)
{
	mapped = (struct mapped_spares){ .pool = POOL_OF(struct spare_link) };
}
