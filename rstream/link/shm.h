/*
 * The link over shared memory: a ring for each direction. docs/formats/shm.md has the layout.
 *
 * Ordering. A side commits with a compare-and-swap on its offset word, which publishes its copy, fails once the word is
 * frozen, and comes before its load of the other side's bells. A sleeper sets its bell and then loads the offset word.
 * So either the sleeper sees the commit or the committer sees the bell.
 */
#pragma once

#include "rstream/link/link.h"

enum { SHM_VERSION = 1, SHM_HEADER_SIZE = 4096, SHM_BOARD_WORDS = 8 };

#define SHM_FROZEN (UINT64_C(1) << 63)
/* Only one side may deliver the residue of a frozen direction; the first to set its bit in the tail does. */
#define SHM_REPLAYED (UINT64_C(1) << 62)
#define SHM_SALVAGED (UINT64_C(1) << 61)
#define SHM_OFFSET (SHM_SALVAGED - 1)

struct shm_direction {
	_Alignas(128) _Atomic uint64_t head;
	_Atomic uint64_t origin; /* moves only while the ring is empty */
	_Alignas(128) _Atomic uint64_t tail;
	_Alignas(128) _Atomic uint32_t reader_bells;
	_Atomic uint32_t writer_bells;
	/* The rest belongs to the stream at the writing side. */
	_Alignas(128) _Atomic uint32_t ticket;
	_Atomic uint64_t board[SHM_BOARD_WORDS];
};

struct shm_header {
	uint32_t version, window;
	struct shm_direction directions[2];
};

struct shm_link {
	struct link link;
	struct shm_direction *tx, *rx;
	uint64_t rewind_at; /* look at the tail again once this much is written */
	uint32_t bells_due; /* the peer's bells that commits have taken, for the stream to ring */
	bool tx_frozen, rx_frozen; /* as last seen */
};

struct shm_bounds {
	uint64_t from, to;
};

static inline size_t shm_size(uint32_t window)
{
	return SHM_HEADER_SIZE + 2 * (size_t)window;
}

/* Side 0 brings zeroed memory of shm_size(window) and formats it. False when side 1 finds another format. */
bool shm_open_link(struct shm_link *shm, void *memory, uint32_t window, int side);

/* Freezing is idempotent and needs no reply. Each returns the residue, which the caller checks if it is the peer's. */
struct shm_bounds shm_freeze_tx(struct shm_link *shm);
struct shm_bounds shm_freeze_rx(struct shm_link *shm);
/* Whether this side won the right to replay its frozen residue, or to read the peer's from the ring alone. */
bool shm_claim_replay(struct shm_link *shm);
bool shm_claim_salvage(struct shm_link *shm);

/* The link's operations, for the paths that cannot afford an indirect call. */
void shm_refresh_tx(struct link *link);

static inline struct shm_link *shm_of(struct link *link)
{
	return container_of(link, struct shm_link, link);
}

static inline void shm_refresh_rx(struct link *link)
{
	struct shm_link *shm = shm_of(link);
	uint64_t word = atomic_load(&shm->rx->head), head = word & ~SHM_FROZEN;

	if (unlikely(head < link->received || head - link->consumed > link->window))
		link->state = LINK_CORRUPT;
	if (unlikely(link->state != LINK_UP))
		return;
	if (head != link->received)
		link->rx_origin = load_relaxed(&shm->rx->origin);
	link->received = head;
	shm->rx_frozen |= word != head;
}

static inline bool shm_commit(struct shm_link *shm, _Atomic uint64_t *word, uint64_t *offset, size_t length,
			      bool *frozen)
{
	uint64_t seen = *offset;

	if (likely(!*frozen && atomic_compare_exchange_strong(word, &seen, seen + length))) {
		*offset += length;
		return true;
	}
	if (!*frozen && !(seen & SHM_FROZEN))
		shm->link.state = LINK_CORRUPT;
	*frozen = true;
	return false;
}

static inline bool shm_publish(struct link *link, size_t length)
{
	struct shm_link *shm = shm_of(link);

	if (unlikely(!shm_commit(shm, &shm->tx->head, &link->written, length, &shm->tx_frozen)))
		return false;
	if (unlikely(atomic_load(&shm->tx->reader_bells)))
		shm->bells_due |= atomic_exchange(&shm->tx->reader_bells, 0);
	return true;
}

static inline bool shm_release(struct link *link, size_t length)
{
	struct shm_link *shm = shm_of(link);

	if (unlikely(!shm_commit(shm, &shm->rx->tail, &link->consumed, length, &shm->rx_frozen)))
		return false;
	if (unlikely(atomic_load(&shm->rx->writer_bells)) && link_is_roomy(link, link_unread(link)))
		shm->bells_due |= atomic_exchange(&shm->rx->writer_bells, 0);
	return true;
}
