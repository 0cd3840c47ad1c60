/* The link and the control channel. Both ends use the writer's ring, which keeps each byte until it is consumed. */
#include <string.h>

#include "tests/model/session/world.h"

static union {
	struct shm_header header;
	uint8_t bytes[SHM_HEADER_SIZE + 2 * WINDOW];
} memory;

static struct end *owner_of(struct link *link)
{
	return container_of(link, struct end, shm.link);
}

static void send_frame(struct link *link, bool credit)
{
	struct end *to = peer_of(owner_of(link));
	struct process *process = process_of(to);

	if (scenario.medium == MEDIUM_TRUNK)
		process->frames[process->frame_count++] = (struct frame){ number_of(to), credit };
}

static bool publish(struct link *link, size_t length)
{
	link->written += length;
	send_frame(link, false);
	return true;
}

static bool release(struct link *link, size_t length)
{
	link->consumed += length;
	send_frame(link, true);
	return true;
}

static void refresh_state(struct link *link)
{
	struct end *end = owner_of(link), *writer = peer_of(end);

	bool has_all = end->delivered == writer->shm.link.written && !world.link_cut;

	if (link->state == LINK_UP &&
	    ((writer->left_link && has_all) || (end->link_down && !(has_all && process_of(writer)->gone))))
		link->durable = false;
	if (end->link_down)
		link->state = LINK_DOWN;
}

static void refresh_tx(struct link *link)
{
	link->acked = owner_of(link)->credited;
	refresh_state(link);
}

static void refresh_rx(struct link *link)
{
	link->received = owner_of(link)->delivered;
	refresh_state(link);
}

static void freeze_tx(struct link *link)
{
	refresh_tx(link);
	owner_of(link)->left_link = scenario.durable;
}

static const struct link_ops fabric = {
	.piece = WINDOW,
	.freeze_tx = freeze_tx,
	.publish = publish,
	.release = release,
	.refresh_tx = refresh_tx,
	.refresh_rx = refresh_rx,
};

void carrier_open(void)
{
	memset(&memory.header, 0, sizeof memory.header);
	for (struct end *end = world.ends; end < world.ends + end_count(); end++) {
		struct link *link = &end->shm.link;

		if (on_shm())
			shm_open_link(&end->shm, &memory, WINDOW, (int)number_of(end));
		else
			*link = (struct link){
				.ops = &fabric, .window = WINDOW, .state = LINK_UP, .durable = scenario.durable
			};
		link->tx_size = link->rx_size = WINDOW;
		link->tx_ring = end->ring;
		link->rx_ring = peer_of(end)->ring;
	}
}

/* The shared header is mostly padding, so the world holds only the words that change. */
void carrier_save(void)
{
	for (struct end *end = world.ends; on_shm() && end < world.ends + 2; end++) {
		end->shared_words[0] = load_relaxed(&end->shm.tx->head);
		end->shared_words[1] = load_relaxed(&end->shm.tx->tail);
		for (unsigned word = 0; word <= SHM_NOTICE_TO; word++)
			end->shared_words[2 + word] = load_relaxed(&end->shm.tx->notice[word]);
	}
}

void carrier_restore(void)
{
	for (struct end *end = world.ends; on_shm() && end < world.ends + 2; end++) {
		store_relaxed(&end->shm.tx->head, end->shared_words[0]);
		store_relaxed(&end->shm.tx->tail, end->shared_words[1]);
		for (unsigned word = 0; word <= SHM_NOTICE_TO; word++)
			store_relaxed(&end->shm.tx->notice[word], end->shared_words[2 + word]);
	}
}

static bool can_receive(const struct end *end, enum medium medium)
{
	return scenario.medium == medium && !world.link_cut && !end->link_down && end->engaged;
}

bool deliver_data(struct end *end)
{
	if (!can_receive(end, MEDIUM_FABRIC) || end->delivered == peer_of(end)->shm.link.written)
		return false;
	end->delivered++;
	return true;
}

bool deliver_credit(struct end *end)
{
	if (!can_receive(end, MEDIUM_FABRIC) || end->credited == peer_of(end)->shm.link.consumed)
		return false;
	end->credited++;
	return true;
}

bool deliver_frame(struct end *end)
{
	struct process *process = process_of(end);
	struct frame frame = process->frames[0];

	if (!process->frame_count || frame.to != number_of(end) || world.link_cut)
		return false;
	memmove(process->frames, process->frames + 1, sizeof process->frames - sizeof frame);
	process->frames[MOST_FRAMES - 1] = (struct frame){ 0 };
	process->frame_count--;
	if (!can_receive(end, MEDIUM_TRUNK))
		return true;
	if (frame.credit)
		end->credited++;
	else
		end->delivered++;
	return true;
}

void carrier_tell(struct end *end)
{
	const struct notice *mine = &end->session.epoch.mine;
	struct end *to = peer_of(end);

	if (!on_shm() && to->engaged && !world.channel_lost) {
		require(to->inbox_length < MOST_NOTICES - 1, "an end never stops sending notices");
		to->inbox[to->inbox_length++] = (struct wire_notice){ mine->flags,    mine->reason, mine->start,
								      mine->consumed, mine->from,   mine->to };
	}
}

struct notice carrier_next_notice(struct end *end)
{
	struct wire_notice first = end->inbox[0];

	memmove(end->inbox, end->inbox + 1, sizeof end->inbox - sizeof first);
	end->inbox_length--;
	end->promised -= end->promised > 0;
	return (struct notice){
		first.flags, first.reason, first.start, first.consumed, first.from, first.to, PREFIX_TAG
	};
}

void carrier_drop_notices(struct end *end)
{
	end->inbox_length = end->promised;
	memset(end->inbox + end->promised, 0, (MOST_NOTICES - end->promised) * sizeof end->inbox[0]);
}
