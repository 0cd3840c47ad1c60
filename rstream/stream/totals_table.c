#include "rstream/stream/totals_table.h"

#include <sys/mman.h>

#include "rstream/base/random.h"
#include "rstream/stream/status_table.h"

static struct totals_table *table(void)
{
	return load_acquire(&status_record.totals.table);
}

void totals_open(void)
{
	struct totals_locator *locator = &status_record.totals;

	if (table())
		return;

	long address =
		sys(mmap, NULL, sizeof(struct totals_table), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (address < 0)
		return;
	locator->family = random_number();
	locator->table = (struct totals_table *)address;
}

static unsigned slot_for(uint32_t role, uint16_t port)
{
	struct totals_table *totals = table();

	for (unsigned slot = TOTALS_FIRST_KEYED; totals && port && slot < TOTALS_SLOTS; slot++) {
		uint32_t key = load_relaxed(&totals->keys[slot]);

		if ((!key && atomic_compare_exchange_strong(&totals->keys[slot], &key, role | port)) ||
		    key == (role | port))
			return slot;
	}
	return TOTALS_OTHER;
}

void totals_place_call(struct totals_place *place, uint16_t port)
{
	store_relaxed(&place->slot, slot_for(TOTALS_CALLED, port));
}

unsigned totals_find(struct totals_place *place, const struct anchor *anchor)
{
	unsigned slot = load_relaxed(&place->slot);

	if (likely(slot))
		return slot;
	slot = slot_for(anchor->connector ? TOTALS_CALLED : TOTALS_SERVED, anchor_port(anchor->fd, anchor->connector));
	store_relaxed(&place->slot, slot);
	return slot;
}

static void add(_Atomic uint64_t *counter, uint64_t count)
{
	atomic_fetch_add_explicit(counter, count, memory_order_relaxed);
}

void totals_count_bytes(unsigned slot, enum path path, uint64_t bytes)
{
	struct totals_table *totals = table();
	/* A fork child's thread has the address that its parent's had. */
	unsigned shard = (status_table_thread_hash() + status_record.facts.pid) % TOTALS_SHARDS;

	if (totals && bytes)
		add(path == PATH_KERNEL ? &totals->kernel[shard][slot] : &totals->slots[slot].bytes[path], bytes);
}

void totals_count_upgrade(unsigned slot, enum path path)
{
	if (table())
		add(&table()->slots[slot].upgrades[path], 1);
}

void totals_count_handback(unsigned slot, enum reason reason)
{
	if (table() && reason < REASON_COUNT)
		add(&table()->slots[slot].handbacks[reason], 1);
}

void totals_count_wrong_proof(void)
{
	if (table())
		add(&table()->slots[TOTALS_NO_PORT].wrong_proofs, 1);
}
