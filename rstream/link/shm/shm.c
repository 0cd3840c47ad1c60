#include "rstream/link/shm/shm.h"

/* A ring that keeps running empty stays within its first page. One that does not is looked at ever more seldom. */
enum { REWIND_AFTER = 2 << 10, FIRST_REWIND_RETRY = 64, LAST_REWIND_RETRY = 32 << 10 };
/* Small enough that the peer copies one piece while we copy the next. */
enum { PIECE = 32 << 10, PREFETCH_AHEAD = 1024 };
/* For so many ticks, a thread's writes to one link with nothing in between count as one. */
enum { ONE_WRITE = 4096 };

THREAD_LOCAL struct ticks ticks;

_Static_assert(sizeof(struct shm_header) <= SHM_HEADER_SIZE, "the header is one page");

static void take_tail(struct link *link, uint64_t word)
{
	uint64_t tail = word & SHM_OFFSET;

	if (tail < link->acked || tail > link->written)
		link->state = LINK_CORRUPT;
	else
		link->acked = tail;
	link->tx_frozen |= word != tail;
}

static void refresh_tx(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	take_tail(link, atomic_load(&shm->tx->tail));
	if (link->written < link->refresh_at || link->tx_frozen)
		return;
	if (link->acked != link->written) {
		shm->rewind_retry = least(most(2 * shm->rewind_retry, FIRST_REWIND_RETRY), LAST_REWIND_RETRY);
		link->refresh_at = link->written + shm->rewind_retry;
		return;
	}
	shm->rewind_retry /= 4;
	link->refresh_at = link->written + shm->rewind_after;
	link->tx_origin = link->written;
	store_relaxed(&shm->tx->origin, link->written);
}

static void refresh_rx(struct link *link)
{
	struct shm_direction *rx = shm_of(link)->rx;
	uint64_t word = atomic_load(&rx->head), head = word & ~SHM_FROZEN;
	bool sealed = word != head;

	if (unlikely(sealed))
		head = most(head, atomic_load(&rx->staged_end) & ~SHM_FROZEN);
	if (unlikely(head < link->received || head - link->consumed > link->window))
		link->state = LINK_CORRUPT;
	if (unlikely(link->state != LINK_UP))
		return;
	if (head != link->received)
		link->rx_origin = load_relaxed(&rx->origin);
	link->received = head;
	link->rx_sealed |= sealed;
}

static inline bool commit(struct link *link, _Atomic uint64_t *word, uint64_t *offset, size_t length, bool *frozen)
{
	uint64_t seen = *offset;

	if (likely(!*frozen && atomic_compare_exchange_strong(word, &seen, seen + length))) {
		*offset += length;
		return true;
	}
	if (!*frozen && !(seen & SHM_FROZEN))
		link->state = LINK_CORRUPT;
	*frozen = true;
	return false;
}

void shm_call_readers(struct link *link)
{
	struct shm_direction *tx = shm_of(link)->tx;

	if (unlikely(atomic_load(&tx->reader_doorbells)))
		link->doorbells_due |= atomic_exchange(&tx->reader_doorbells, 0);
}

static void store_time(struct shm_time *time, uint64_t now)
{
	store_relaxed(&time->kernel_write, ticks.kernel_write);
	store_release(&time->at, now);
}

static ALWAYS_INLINE void date_write(struct shm_link *shm)
{
	struct shm_direction *tx = shm->tx;
	uint64_t offset = shm->link.written - shm->link.staged;
	bool follows = shm->wrote_at == ticks.last;
	uint64_t now = shm->wrote_at = ticks_next();

	if (follows && now - shm->dated_at < ONE_WRITE)
		return;
	shm->dated_at = now;
	if (load_relaxed(&shm->rx->consumed) == offset || (load_relaxed(&tx->tail) & SHM_OFFSET) == offset)
		store_time(&tx->oldest, now);
	store_relaxed(&tx->newest_offset, offset);
	store_time(&tx->newest, now);
}

static bool publish(struct link *link, size_t length)
{
	struct shm_link *shm = shm_of(link);
	struct shm_direction *tx = shm->tx;

	if (load_relaxed(&tx->wants_times))
		date_write(shm);
	if (link->has_times)
		store_relaxed(&tx->consumed, link->consumed);

	uint64_t head = link->written - link->staged;

	if (unlikely(!commit(link, &tx->head, &head, link->staged + length, &link->tx_frozen)))
		return false;
	link->written = head;
	link->staged = 0;
	shm_call_readers(link);
	/* The next commit waits for its bytes' cache line, which the reader has; so that is asked for early. */
	if (link_room(link) > PREFETCH_AHEAD)
		prefetch_for_write(link->tx_ring +
				   ((link->written + PREFETCH_AHEAD - link->tx_origin) & (link->window - 1)));
	return true;
}

static bool stage(struct link *link, size_t length)
{
	struct shm_link *shm = shm_of(link);
	uint64_t end = link->written + length;

	if (!commit(link, &shm->tx->staged_end, &shm->staged_end, end - shm->staged_end, &link->tx_frozen))
		return false;
	link->written = end;
	link->staged += length;
	return true;
}

static void freeze_head(struct shm_direction *direction)
{
	atomic_fetch_or(&direction->staged_end, SHM_FROZEN);
	atomic_fetch_or(&direction->head, SHM_FROZEN);
}

static bool release(struct link *link, size_t length)
{
	struct shm_direction *rx = shm_of(link)->rx;

	if (unlikely(!commit(link, &rx->tail, &link->consumed, length, &link->rx_frozen)))
		return false;
	if (unlikely(atomic_load(&rx->writer_doorbells)) && link_is_roomy(link, link_unread(link)))
		link->doorbells_due |= atomic_exchange(&rx->writer_doorbells, 0);
	return true;
}

static void freeze_tx(struct link *link)
{
	struct shm_direction *tx = shm_of(link)->tx;

	/* A replay or a FIN follows, which the reader may find here or on the anchor. */
	if (load_relaxed(&tx->wants_times) && !link->tx_frozen) {
		date_write(shm_of(link));
		ticks_note_kernel_write();
	}
	freeze_head(tx);
	take_tail(link, atomic_fetch_or(&tx->tail, SHM_FROZEN));
	link->tx_frozen = true;
}

static void seal_rx(struct link *link)
{
	freeze_head(shm_of(link)->rx);
	refresh_rx(link);
	link->rx_sealed = true;
}

static uint64_t freeze_rx(struct link *link)
{
	seal_rx(link);
	link->rx_frozen = true;
	return atomic_fetch_or(&shm_of(link)->rx->tail, SHM_FROZEN) & SHM_OFFSET;
}

static bool claim(struct link *link, bool outgoing)
{
	struct shm_link *shm = shm_of(link);
	_Atomic uint64_t *tail = outgoing ? &shm->tx->tail : &shm->rx->tail;
	uint64_t both = SHM_REPLAYED | SHM_SALVAGED, mine = outgoing ? SHM_REPLAYED : SHM_SALVAGED;
	/* A frozen tail changes only by a claim, so one attempt decides. */
	uint64_t seen = atomic_load(tail) & ~both;

	return atomic_compare_exchange_strong(tail, &seen, seen | mine) || (seen & both) == mine;
}

static bool peer_has_claimed(struct link *link)
{
	return shm_of(link)->rx->tail & SHM_REPLAYED;
}

static bool fill(struct link *link, uint8_t *span, const void *bytes, size_t length)
{
	return copier_copy(&shm_of(link)->copier, span, bytes, length);
}

/* The flags are stored last and loaded first, so the fields that they name are there. */
static void post_notice(struct link *link, const struct notice *notice, int anchor_fd)
{
	_Atomic uint64_t *words = shm_of(link)->tx->notice;

	store_relaxed(&words[SHM_NOTICE_DESCRIPTOR], anchor_fd);
	store_relaxed(&words[SHM_NOTICE_REASON], notice->reason);
	store_relaxed(&words[SHM_NOTICE_START], notice->start);
	store_relaxed(&words[SHM_NOTICE_FROM], notice->from);
	store_relaxed(&words[SHM_NOTICE_TO], notice->to);
	words[SHM_NOTICE_FLAGS] = notice->flags;
}

static bool fetch_notice(struct link *link, uint32_t known, struct notice *notice)
{
	_Atomic uint64_t *words = shm_of(link)->rx->notice;

	*notice = (struct notice){ .flags = words[SHM_NOTICE_FLAGS] };
	notice->reason = load_relaxed(&words[SHM_NOTICE_REASON]);
	notice->start = load_relaxed(&words[SHM_NOTICE_START]);
	notice->from = load_relaxed(&words[SHM_NOTICE_FROM]);
	notice->to = load_relaxed(&words[SHM_NOTICE_TO]);
	return notice->flags != known;
}

static void arm(struct link *link, bool outgoing, uint32_t doorbell)
{
	struct shm_link *shm = shm_of(link);
	_Atomic uint32_t *armed = outgoing ? &shm->tx->writer_doorbells : &shm->rx->reader_doorbells;

	if (!(*armed & doorbell))
		*armed |= doorbell;
}

static void ask_for_times(struct link *link)
{
	shm_of(link)->rx->wants_times = link->has_times = true;
}

/* The newest offset is stored before its time and loaded after it, so no byte gets a later write's time. */
static struct write_time time_of(struct link *link, uint64_t offset)
{
	struct shm_direction *rx = shm_of(link)->rx;
	struct write_time newest = { load_acquire(&rx->newest.at), load_relaxed(&rx->newest.kernel_write) };

	if (load_relaxed(&rx->newest_offset) <= offset)
		return newest;
	return (struct write_time){ load_relaxed(&rx->oldest.at), load_relaxed(&rx->oldest.kernel_write) };
}

static void close_link(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	link->state = LINK_DOWN;
	if (shm->dispose)
		shm->dispose(shm, (char *)least((uintptr_t)shm->tx, (uintptr_t)shm->rx) -
					  offsetof(struct shm_header, directions));
}

static const struct link_ops operations = {
	.piece = PIECE,
	.shared_offsets = true,
	.publish = publish,
	.stage = stage,
	.release = release,
	.refresh_tx = refresh_tx,
	.refresh_rx = refresh_rx,
	.close = close_link,
	.fill = fill,
	.freeze_tx = freeze_tx,
	.seal_rx = seal_rx,
	.freeze_rx = freeze_rx,
	.claim = claim,
	.peer_has_claimed = peer_has_claimed,
	.post_notice = post_notice,
	.fetch_notice = fetch_notice,
	.arm = arm,
	.ask_for_times = ask_for_times,
	.time_of = time_of,
};

void shm_tuck_first_ring(struct shm_link *shm, void *memory, size_t offset, int side)
{
	if (side == 1) {
		shm->link.rx_ring = (uint8_t *)memory + offset;
		return;
	}
	shm->link.tx_ring = (uint8_t *)memory + offset;
	shm->link.refresh_at = shm->rewind_after = (SHM_HEADER_SIZE - offset) / 2;
}

/* Word by word, since a waiter may still load one through its snapshot. */
void shm_wipe(void *memory)
{
	struct shm_header *header = memory;

	for (size_t i = 0; i < ARRAY_LENGTH(header->directions); i++) {
		struct shm_direction *direction = &header->directions[i];

		store_relaxed(&direction->head, 0);
		store_relaxed(&direction->origin, 0);
		store_relaxed(&direction->oldest.at, 0);
		store_relaxed(&direction->newest.at, 0);
		store_relaxed(&direction->newest_offset, 0);
		store_relaxed(&direction->consumed, 0);
		store_relaxed(&direction->staged_end, 0);
		store_relaxed(&direction->tail, 0);
		store_relaxed(&direction->wants_times, 0);
		store_relaxed(&direction->reader_doorbells, 0);
		store_relaxed(&direction->writer_doorbells, 0);
		store_relaxed(&direction->ticket, 0);
		for (size_t word = 0; word < SHM_NOTICE_WORDS; word++)
			store_relaxed(&direction->notice[word], 0);
	}
}

bool shm_open_link(struct shm_link *shm, void *memory, uint32_t window, int side)
{
	struct shm_header *header = memory;
	struct shm_direction *tx = &header->directions[side], *rx = &header->directions[!side];
	uint8_t *rings = (uint8_t *)memory + SHM_HEADER_SIZE;

	if (side == 0) {
		header->version = SHM_VERSION;
		header->window = window;
	}
	*shm = (struct shm_link){
		.link = { .ops = &operations,
			  .tx_ring = rings + side * window,
			  .rx_ring = rings + !side * window,
			  .refresh_at = REWIND_AFTER,
			  .tx_size = window,
			  .rx_size = window,
			  .window = window,
			  .state = LINK_UP,
			  .head = &rx->head,
			  .tail = &tx->tail,
			  .futex = &tx->ticket,
			  .peer_futex = &rx->ticket },
		.tx = tx,
		.rx = rx,
		.rewind_after = REWIND_AFTER,
	};
	return header->version == SHM_VERSION && header->window == window;
}
