#include "rstream/link/shm.h"

/* A ring that keeps running empty stays within its first pages, so a stream of small messages touches few. */
enum { REWIND_AFTER = 8 << 10, REWIND_RETRY = 32 << 10 };

_Static_assert(sizeof(struct shm_header) <= SHM_HEADER_SIZE, "the header is one page");

static void take_tail(struct shm_link *shm, uint64_t word)
{
	struct link *link = &shm->link;
	uint64_t tail = word & SHM_OFFSET;

	if (tail < link->acked || tail > link->written)
		link->state = LINK_CORRUPT;
	else
		link->acked = tail;
	shm->tx_frozen |= word != tail;
}

void shm_refresh_tx(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	take_tail(shm, atomic_load(&shm->tx->tail));
	if (link->written < shm->rewind_at || shm->tx_frozen)
		return;
	shm->rewind_at = link->written + (link->acked == link->written ? REWIND_AFTER : REWIND_RETRY);
	if (link->acked == link->written) {
		link->tx_origin = link->written;
		store_relaxed(&shm->tx->origin, link->written);
	}
}

/* The memory belongs to whoever mapped it. */
static void shm_close(struct link *link)
{
	link->state = LINK_DOWN;
}

static const struct link_ops operations = { shm_publish, shm_release, shm_refresh_tx, shm_refresh_rx, shm_close };

bool shm_open_link(struct shm_link *shm, void *memory, uint32_t window, int side)
{
	struct shm_header *header = memory;
	uint8_t *rings = (uint8_t *)memory + SHM_HEADER_SIZE;

	if (side == 0) {
		header->version = SHM_VERSION;
		header->window = window;
	}
	*shm = (struct shm_link){
		.link = { .ops = &operations,
			  .tx_ring = rings + side * window,
			  .rx_ring = rings + !side * window,
			  .window = window,
			  .state = LINK_UP },
		.tx = &header->directions[side],
		.rx = &header->directions[!side],
		.rewind_at = REWIND_AFTER,
	};
	return header->version == SHM_VERSION && header->window == window;
}

struct shm_bounds shm_freeze_tx(struct shm_link *shm)
{
	atomic_fetch_or(&shm->tx->head, SHM_FROZEN);
	take_tail(shm, atomic_fetch_or(&shm->tx->tail, SHM_FROZEN));
	shm->tx_frozen = true;
	return (struct shm_bounds){ shm->link.acked, shm->link.written };
}

struct shm_bounds shm_freeze_rx(struct shm_link *shm)
{
	atomic_fetch_or(&shm->rx->head, SHM_FROZEN);

	uint64_t tail = atomic_fetch_or(&shm->rx->tail, SHM_FROZEN) & SHM_OFFSET;

	shm_refresh_rx(&shm->link);
	shm->rx_frozen = true;
	return (struct shm_bounds){ tail, shm->link.received };
}

static bool claim(_Atomic uint64_t *tail, uint64_t mine, uint64_t theirs)
{
	/* A frozen tail changes only by a claim, so one attempt decides. */
	uint64_t seen = atomic_load(tail) & ~(mine | theirs);

	return atomic_compare_exchange_strong(tail, &seen, seen | mine) || (seen & (mine | theirs)) == mine;
}

bool shm_claim_replay(struct shm_link *shm)
{
	return claim(&shm->tx->tail, SHM_REPLAYED, SHM_SALVAGED);
}

bool shm_claim_salvage(struct shm_link *shm)
{
	return claim(&shm->rx->tail, SHM_SALVAGED, SHM_REPLAYED);
}
