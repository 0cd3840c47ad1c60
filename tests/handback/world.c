#include "tests/handback/world.h"

#include <string.h>

struct world world;

static struct party *const writer = &world.writer, *const reader = &world.reader;
static struct link *const tx = &world.writer.shm.link, *const rx = &world.reader.shm.link;

static bool said(const struct party *party, uint32_t flags)
{
	return party->state.mine.flags & flags;
}

static bool heard(const struct party *party, uint32_t flags)
{
	return party->state.theirs.flags & flags;
}

static bool has_told_all(const struct party *party)
{
	return party->told == party->state.mine.flags;
}

static void require(bool condition, const char *otherwise)
{
	if (!condition)
		world.wrong = otherwise;
}

/* A fabric whose data and credits arrive late, or never. */

static bool fabric_publish(struct link *link, size_t length)
{
	link->written += length;
	return true;
}

static bool fabric_release(struct link *link, size_t length)
{
	link->consumed += length;
	return true;
}

static void fabric_refresh_tx(struct link *link)
{
	link->acked = world.fabric.credited;
}

static void fabric_refresh_rx(struct link *link)
{
	link->received = world.fabric.delivered;
}

static void deliver_data(void)
{
	uint8_t offset = world.fabric.delivered;

	if (world.on_shm || world.fabric.cut || offset == tx->written)
		return;
	rx->rx_ring[offset % WINDOW] = tx->tx_ring[offset % WINDOW];
	world.fabric.delivered++;
}

static void deliver_credit(void)
{
	world.fabric.credited += !world.on_shm && !world.fabric.cut && world.fabric.credited < rx->consumed;
}

static void cut_fabric(void)
{
	world.fabric.cut = !world.on_shm;
}

void world_begin(bool on_shm)
{
	static const struct link_ops fabric = { fabric_publish, fabric_release, fabric_refresh_tx, fabric_refresh_rx,
						NULL };

	memset(&world, 0, sizeof(world));
	world.on_shm = on_shm;
	shm_open_link(&writer->shm, &world.memory, WINDOW, 0);
	shm_open_link(&reader->shm, &world.memory, WINDOW, 1);
	if (!on_shm) {
		tx->ops = rx->ops = &fabric;
		rx->rx_ring = rx->tx_ring;
	}
}

/* Notices. */

static void tell(struct party *party)
{
	if (party->dead || has_told_all(party))
		return;
	if (world.on_shm)
		party->notice_count = 0;
	party->notices[party->notice_count++] = party->state.mine;
	party->told = party->state.mine.flags;
}

static void hear(struct party *party, struct party *from)
{
	if (party->dead || !from->notice_count)
		return;
	if (!world.on_shm)
		party->shm.link.ops->refresh_rx(&party->shm.link);
	require(handback_hear(&party->state, &from->notices[0], &party->shm.link), "an honest notice is refused");
	from->notice_count--;
	memmove(from->notices, from->notices + 1, sizeof(struct notice) * (MOST_NOTICES - 1));
	memset(&from->notices[MOST_NOTICES - 1], 0, sizeof(struct notice));
}

/* The writer. */

static void send_on_anchor(uint8_t byte)
{
	world.anchor.bytes[world.anchor.sent++] = byte;
}

/*
 * An heir, which shares the socket by fork, goes on only where the dead owner left no mark of hazard. The reader's look
 * at the board and its read are one step for it, as transfer.c takes only bytes that came before that look.
 */
static bool writer_has_heir(void)
{
	return world.on_shm && !writer->notice_count && !(writer->frozen && tx->acked != tx->written);
}

static void write_a_byte(void)
{
	if (world.written == MOST_BYTES || world.anchor.finished)
		return;
	if (writer->dead ? writer_has_heir() : !said(writer, NOTICE_STARTED) || writer->told & NOTICE_REPLAYED) {
		send_on_anchor(world.written++);
	} else if (!writer->dead && !writer->frozen && has_told_all(writer) && handback_may_publish(&writer->state) &&
		   link_room(tx)) {
		tx->tx_ring[(tx->written - tx->tx_origin) % WINDOW] = world.written;
		world.written += tx->ops->publish(tx, 1);
	}
}

static void writer_refreshes(void)
{
	if (!writer->dead && !writer->frozen)
		tx->ops->refresh_tx(tx);
}

static void start(uint32_t flags)
{
	if (writer->dead || writer->leaving || !handback_may_start(&writer->state))
		return;
	writer->state.mine.flags |= flags;
	writer->state.mine.start = world.anchor.sent;
}

static void writer_starts(void)
{
	start(NOTICE_STARTED);
}

static void writer_starts_holding(void)
{
	if (world.anchor.sent)
		start(NOTICE_STARTED | NOTICE_HOLDING);
}

/* This is the first half of a freeze; the real one repeats it. */
static void writer_leaves(void)
{
	if (writer->dead)
		return;
	writer->leaving = true;
	if (world.on_shm)
		writer->shm.tx->head |= SHM_FROZEN;
}

static void writer_is_told_to_leave(void)
{
	if (heard(writer, NOTICE_STOP) || writer->shm.tx_frozen || world.fabric.cut || reader->dead ||
	    world.written == MOST_BYTES)
		writer_leaves();
}

static void writer_freezes(void)
{
	struct notice *mine = &writer->state.mine;

	if (writer->dead || !writer->leaving || writer->frozen || !has_told_all(writer))
		return;
	if (world.on_shm)
		shm_freeze_tx(&writer->shm);
	writer->frozen = true;
	mine->from = world.on_shm ? tx->acked : handback_replay_from(&writer->state, tx);
	mine->to = tx->written;
}

static void writer_claims(void)
{
	if (writer->dead || !writer->frozen || said(writer, NOTICE_REPLAYING))
		return;
	writer->state.mine.flags |= NOTICE_REPLAYING;
	world.replayed =
		!world.on_shm || shm_claim_replay(&writer->shm) ? writer->state.mine.from : writer->state.mine.to;
}

static void writer_replays(void)
{
	if (writer->dead || !said(writer, NOTICE_REPLAYING) || (!world.on_shm && !has_told_all(writer)))
		return;
	if (world.replayed < writer->state.mine.to)
		send_on_anchor(tx->tx_ring[(world.replayed++ - tx->tx_origin) % WINDOW]);
	else
		writer->state.mine.flags |= NOTICE_REPLAYED;
}

static void writer_finishes(void)
{
	world.anchor.finished |= writer->dead || writer->told & NOTICE_REPLAYED;
}

static void writer_dies(void)
{
	writer->dead |= !reader->dead;
}

static void writer_tells(void)
{
	tell(writer);
}

static void writer_hears(void)
{
	hear(writer, reader);
}

/* The reader. */

static bool reader_uses_core(void)
{
	return !reader->dead && !world.anchor_only;
}

static void reader_gets_ready(void)
{
	if (!reader_uses_core() || said(reader, NOTICE_READY) || reader->leaving || reader->state.bounded)
		return;
	reader->state.mine.flags |= NOTICE_READY;
	reader->state.anchor_read = world.anchor.read;
}

static void reader_arrives(void)
{
	if (reader_uses_core() && !reader->leaving && handback_owes_arrival(&reader->state))
		reader->state.mine.flags |= NOTICE_ARRIVED;
}

static void reader_refreshes(void)
{
	if (reader_uses_core())
		rx->ops->refresh_rx(rx);
}

static void reader_leaves(void)
{
	if (!reader_uses_core() || reader->leaving)
		return;
	reader->leaving = true;
	reader->state.mine.flags |= NOTICE_STOP;
	reader->state.mine.consumed = rx->consumed;
	if (world.on_shm)
		reader->shm.rx->head |= SHM_FROZEN;
}

static void reader_freezes(void)
{
	if (!world.on_shm || !reader_uses_core() || reader->frozen)
		return;
	if (reader->leaving || reader->shm.rx_frozen || reader->state.bounded) {
		world.bounds = shm_freeze_rx(&reader->shm);
		reader->frozen = true;
	}
}

static void reader_bounds(void)
{
	if (!reader_uses_core() || !reader->frozen)
		return;
	hear(reader, writer);
	require(handback_bound(&reader->state, world.bounds.from, world.bounds.to, rx), "honest bounds are refused");
}

/* On shared memory, the reader freezes and bounds before it does anything else. */
static bool reader_is_between(void)
{
	return world.on_shm && (reader->leaving || reader->shm.rx_frozen || reader->state.bounded) &&
	       !(reader->frozen && reader->state.bounded);
}

static void reader_learns_of_death(void)
{
	if (!reader_uses_core() || !writer->dead || writer->notice_count || reader->orphaned)
		return;
	reader_leaves();
	if (reader_is_between())
		return;
	reader->orphaned = true;
	handback_orphan(&reader->state, world.on_shm && shm_claim_salvage(&reader->shm));
}

static void receive(uint8_t byte)
{
	require(byte == world.read++, "a byte is lost or doubled");
}

static void read_anchor(bool may_end)
{
	if (world.anchor.read < world.anchor.sent) {
		receive(world.anchor.bytes[world.anchor.read++]);
		reader->state.anchor_read += said(reader, NOTICE_READY);
	} else if (world.anchor.finished && may_end) {
		world.ending = ENDED_CLEANLY;
		require(world.read == world.written, "the stream ends cleanly before its last byte");
	}
}

static void read_link(void)
{
	uint8_t byte = rx->rx_ring[(rx->consumed - rx->rx_origin) % WINDOW];

	if (reader->frozen)
		rx->consumed++;
	else if (!rx->ops->release(rx, 1))
		return;
	receive(byte);
}

static void read_a_byte(void)
{
	struct handback *state = &reader->state;
	struct read_plan plan = handback_plan(state, rx);

	if (!reader_uses_core())
		return read_anchor(true);
	if (reader_is_between())
		return;
	if (plan.source == READ_LINK) {
		read_link();
	} else if (state->lost) {
		world.ending = ENDED_IN_RESET;
	} else if (plan.source == READ_ANCHOR) {
		read_anchor(handback_fate_known(state));
	} else if (plan.source == READ_DISCARD && heard(reader, NOTICE_REPLAYING) &&
		   world.anchor.read < world.anchor.sent) {
		world.anchor.read++;
		state->anchor_read++;
	}
}

/* From here on the program, or another that it runs, reads the anchor by itself. */
static void reader_drops_the_link(void)
{
	if (reader_uses_core() && (reader->leaving || reader->state.bounded) && !reader_is_between() &&
	    has_told_all(reader))
		world.anchor_only = handback_anchor_suffices(&reader->state, rx);
}

/* Its heir reads on. There is none on a fabric, or once the reader may have had bytes that a replay repeats. */
static void reader_dies(void)
{
	reader->dead |= world.on_shm && !writer->dead && !(reader->frozen && world.bounds.from != world.bounds.to);
}

static void reader_tells(void)
{
	tell(reader);
}

static void reader_hears(void)
{
	if (reader_uses_core())
		hear(reader, writer);
}

#define DUE(move)                                                                                                      \
	{                                                                                                              \
#move, move, false                                                                                     \
	}
#define OPTIONAL(move)                                                                                                 \
	{                                                                                                              \
#move, move, true                                                                                      \
	}

const struct move moves[] = {
	DUE(write_a_byte),
	DUE(read_a_byte),
	DUE(deliver_data),
	DUE(deliver_credit),
	DUE(writer_refreshes),
	DUE(writer_starts),
	DUE(writer_is_told_to_leave),
	DUE(writer_freezes),
	DUE(writer_claims),
	DUE(writer_replays),
	DUE(writer_finishes),
	DUE(writer_tells),
	DUE(writer_hears),
	DUE(reader_gets_ready),
	DUE(reader_arrives),
	DUE(reader_refreshes),
	DUE(reader_freezes),
	DUE(reader_bounds),
	DUE(reader_learns_of_death),
	DUE(reader_tells),
	DUE(reader_hears),
	OPTIONAL(writer_starts_holding),
	OPTIONAL(writer_leaves),
	OPTIONAL(reader_leaves),
	OPTIONAL(reader_drops_the_link),
	OPTIONAL(cut_fabric),
	OPTIONAL(writer_dies),
	OPTIONAL(reader_dies),
};
const unsigned move_count = ARRAY_LENGTH(moves);
