#include "tests/model/trunk/model.h"

#include "rstream/link/budget.h"
#include "rstream/link/ciphers.h"
#include "rstream/protocol/frame.h"
#include "tests/lib/lib.h"
#include "tests/model/trunk/wire.h"

/* Slots lie in several words of the sweep's bitmap. */
enum { SLOT_STRIDE = 23, MOST_TICKS = 20 };

struct party model_parties[PARTIES];
static struct transport transport;
static uint32_t epochs, ring;
static unsigned ticks;

static void on_change(struct link_owner *owner)
{
	struct end *end = container_of(owner, struct end, owner);

	end->link->ops->refresh_rx(end->link);
	end->woken = link_view(end->link);
	/* What the epoch relies on when it gives the program a clean end. */
	if (end->woken.state == LINK_DOWN && end->woken.durable && !end->party->deceived)
		fuzz_check(end->party->other->dead && !end->other->has_left &&
			   end->woken.received == end->other->written);
	unlock(&end->lock);
}

static void tell(struct trunk_set *set, const struct message *message)
{
	struct party *to = container_of(set, struct party, trunks)->other;

	if (to->other->dead && message->type == MESSAGE_TRUNK)
		return;
	fuzz_check(to->put - to->taken < MODEL_MESSAGES);
	to->inbox[to->put++ % MODEL_MESSAGES] = *message;
}

static void tell_end(struct end *end, struct message message)
{
	message.to = end - end->party->ends;
	message.from = end->handle;
	end->other->awaited = true;
	tell(&end->party->trunks, &message);
}

static uint64_t silence(struct trunk_set *set)
{
	return container_of(set, struct party, trunks)->silence;
}

void model_begin(unsigned kind)
{
	ring = kind & MODEL_ROOMY ? 4 * LINK_WINDOW : LINK_WINDOW;
	transport.path = kind & MODEL_DURABLE ? PATH_OFI : PATH_HARDWARE;
	settings.encrypt = kind & MODEL_SEALED;
	fuzz_check(!trunk_keys_prepare());
	memset(model_parties, 0, sizeof model_parties);
	settings.memory = UINT64_MAX;
	epochs = ticks = 0;
	for (struct party *party = model_parties; party < model_parties + PARTIES; party++) {
		party->trunks.tell = tell;
		party->trunks.silence = silence;
		party->trunks.keying.peer_kinds = ciphers_allowed();
		party->other = &model_parties[(party - model_parties) ^ 1];
		for (unsigned i = 0; i < MODEL_STREAMS; i++) {
			struct end *end = &party->ends[i];

			end->owner = (struct link_owner){ .lock = &end->lock, .changed = on_change };
			end->party = party;
			end->other = &party->other->ends[i];
		}
	}
}

static struct link_spec request_of(struct end *end, uint32_t window)
{
	return (struct link_spec){ &transport,	&end->party->anchor, window,
				   &end->owner, end->limits,	     &end->party->trunks };
}

/* The two ends have different slots, and each epoch has bytes of its own. */
static void begin_epoch(struct end *end)
{
	size_t slot = (end - end->party->ends + (end < end->other)) * SLOT_STRIDE;

	epochs++;
	end->handle = (uint64_t)epochs << 32 | slot;
	end->salt = epochs * UINT64_C(7919);
	end->written = end->consumed = 0;
	end->woken = (struct link_view){ 0 };
	end->addressed = end->ready = end->leaving = end->has_left = false;
}

void model_offer(struct end *end, uint32_t window)
{
	struct link_spec request = request_of(end, window);
	struct message offer = { .type = MESSAGE_OFFER, .number = window, .bytes = { 0 } };
	enum reason why;

	if (end->link || end->awaited || end->other->link || end->other->awaited || end->party->gone)
		return;
	offer.trunk_shift = __builtin_ctz(ring);
	begin_epoch(end);
	begin_epoch(end->other);
	if ((end->link = trunk_offer(&request, &offer, &why)))
		tell_end(end, offer);
}

static void address(struct end *end, uint64_t peer_handle)
{
	end->link->ops->address(end->link, end->handle, peer_handle);
	end->addressed = true;
	lock(&end->lock);
	on_change(&end->owner);
}

static void hear_of_stream(struct end *end, const struct message *message)
{
	struct link_spec request = request_of(end, message->number);
	enum reason why;

	end->awaited = false;
	if (message->type == MESSAGE_OFFER) {
		end->link = end->party->gone ? NULL : trunk_accept(&request, message, &why);
		tell_end(end, (struct message){ .type = end->link ? MESSAGE_ACCEPT : MESSAGE_DECLINE, .bytes = { 0 } });
	}
	if (message->type == MESSAGE_DECLINE)
		model_close(end);
	else if (end->link)
		address(end, message->from);
}

void model_hear(struct party *party)
{
	if (party->taken == party->put)
		return;

	struct message message = party->inbox[party->taken++ % MODEL_MESSAGES];

	if (message.type == MESSAGE_TRUNK)
		trunk_hear(&party->trunks, &message);
	else
		hear_of_stream(&party->ends[message.to], &message);
}

static bool is_ready(struct end *end)
{
	return end->ready |= end->addressed && end->woken.state == LINK_UP;
}

static bool send_through_buffer(struct end *end, size_t length, bool staged)
{
	struct link *link = end->link;

	for (size_t done = 0, piece; (piece = length - done); done += piece) {
		uint8_t *span = link_tx_span(link, link->written + done, &piece);

		memcpy(span, pattern_at(end->salt + link->written + done), piece);
	}
	return (staged ? link->ops->stage : link->ops->publish)(link, length);
}

static size_t write_or_stage(struct end *end, size_t length, bool staged)
{
	struct link *link = end->link;

	if (!link || end->leaving || !is_ready(end) || !is_ready(end->other))
		return 0;
	length = least(least(length, link->ops->piece), link_room(link));
	lock(&end->lock);
	if (!link_holds(link, length) && !link->ops->grow(link, length))
		length = 0;
	/* A short write may come by the quick path, which reserves nothing. */
	if (length > FRAME_LONGEST || length % 2)
		length = link_reserve(link, length);

	bool sent = link->sends_directly && !staged && length > FRAME_LONGEST &&
		    link->ops->send_directly(link, pattern_at(end->salt + link->written), length);

	if (length && !sent && !send_through_buffer(end, length, staged))
		length = 0;
	unlock(&end->lock);
	end->written += length;
	return length;
}

size_t model_write(struct end *end, size_t length)
{
	return write_or_stage(end, length, false);
}

size_t model_stage(struct end *end, size_t length)
{
	return write_or_stage(end, length, true);
}

size_t model_read(struct end *end, size_t length)
{
	struct link *link = end->link;

	if (!link || !(length = least(length, link_unread(link))))
		return 0;
	lock(&end->lock);
	for (size_t done = 0, piece; (piece = length - done); done += piece) {
		const uint8_t *span = link_rx_span(link, link->consumed + done, &piece);
		bool same = !memcmp(span, pattern_at(end->other->salt + link->consumed + done), piece);

		fuzz_check(same || end->party->deceived);
	}
	fuzz_check(link->ops->release(link, length));
	unlock(&end->lock);
	end->consumed += length;
	return length;
}

static void check_offsets(const struct end *end)
{
	const struct link *link = end->link;

	fuzz_check(link->written == end->written && link->consumed == end->consumed);
	fuzz_check(link->acked <= link->written && link->written - link->acked <= link->tx_size);
	fuzz_check(link->consumed <= link->received && link_unread(link) <= link->rx_size);
	fuzz_check(link->tx_size <= link->window && link->rx_size <= link->window);
	fuzz_check(end->woken.received == link->received && end->woken.acked == link->acked);
	fuzz_check(end->party->deceived ||
		   (link->received <= end->other->written && link->acked <= end->other->consumed));
}

/* What a hand-back replays must still be there, even if the reader has consumed some of it since. */
static void check_residue(const struct end *end)
{
	const struct link *link = end->link;

	check_offsets(end);
	for (size_t offset = end->replay_from, piece; (piece = link->written - offset); offset += piece) {
		const uint8_t *span = link_tx_span(link, offset, &piece);

		fuzz_check(!memcmp(span, pattern_at(end->salt + offset), piece));
	}
}

static void note_leaving(struct end *end)
{
	end->has_left |= !end->party->dead && end->ready && end->other->ready;
}

void model_freeze(struct end *end)
{
	if (!end->link)
		return;
	note_leaving(end);
	lock(&end->lock);
	link_freeze_tx(end->link);
	unlock(&end->lock);
	if (!end->leaving)
		end->replay_from = end->link->acked;
	end->leaving = true;
}

void model_close(struct end *end)
{
	if (!end->link)
		return;
	model_read(end, SIZE_MAX);
	model_freeze(end);
	check_residue(end);
	lock(&end->lock);
	end->link->ops->close(end->link);
	end->link = NULL;
	unlock(&end->lock);
}

static void note_harm(struct party *party, bool deceit)
{
	party->harmed = party->other->harmed = true;
	party->other->deceived = party->deceived |= deceit;
}

void model_cut(struct party *party, bool silent)
{
	note_harm(party, false);
	wire_cut(&party->anchor, silent);
}

bool model_forge(struct party *party, size_t skip, const void *bytes, size_t length)
{
	note_harm(party, !settings.encrypt);
	return wire_forge(&party->anchor, skip, bytes, length);
}

static void deliver_all(void)
{
	for (bool any = true; any;) {
		any = wire_run_jobs();
		for (struct party *party = model_parties; party < model_parties + PARTIES; party++) {
			any |= party->taken != party->put || wire_step(&party->anchor);
			model_hear(party);
		}
	}
}

void model_settle(void)
{
	do {
		trunk_send_all();
		deliver_all();
	} while (all_trunks.unsent_frames);
}

void model_rest(void)
{
	unsigned count = 0;

	do {
		model_settle();
		fuzz_check(count++ < MOST_TICKS);
	} while (wire_fire_timers());
}

/* A wire that is merely slow must not look stalled. */
static void tick(void)
{
	if (ticks++ % 2)
		model_settle();
	wire_fire_timers();
}

static size_t take_size(struct fuzz_input *input)
{
	uint8_t scale = fuzz_byte(input), fraction = fuzz_byte(input);

	return 1 + ((fraction + 1UL) << (scale % 12 + 8) >> 8 >> (scale < 64 ? 8 : 0));
}

static void lie(struct party *party, struct end *end, struct fuzz_input *input)
{
	uint8_t kind = fuzz_byte(input), skip = fuzz_byte(input);
	struct trunk_frame frame;

	fuzz_take(input, &frame, sizeof frame);
	if (kind % 4 == 0) {
		model_forge(party, skip, &frame, 1 + kind / 4 % sizeof frame);
	} else if (kind % 4 == 1 && party->taken != party->put) {
		struct message *message = &party->inbox[party->taken % MODEL_MESSAGES];

		note_harm(party, true);
		if (message->type == MESSAGE_TRUNK) {
			message->from = frame.length;
			message->reason = skip;
			message->number = frame.tag;
		} else {
			message->trunk_is_up = skip;
			message->invitation.token[FABRIC_TOKEN_SIZE - 1] = frame.tag;
		}
	} else if (end->link) {
		frame.tag = trunk_frame_tag(end->handle);
		frame.length >>= kind / 8;
		frame.consumed = end->link->acked + (frame.consumed >> skip % 32);
		model_forge(party, 0, &frame, sizeof frame);
	}
}

void model_lose_peer(struct party *party)
{
	note_harm(party, false);
	party->gone = true;
	trunk_set_close(&party->trunks);
}

void model_kill(struct party *party)
{
	party->dead = true;
	wire_kill(&party->anchor);
	model_lose_peer(party);
	model_lose_peer(party->other);
}

static void harm(struct end *end, struct fuzz_input *input, bool lies)
{
	uint8_t kind = fuzz_byte(input);

	if (kind < 64) {
		note_harm(end->party, false);
		settings.memory = budget_used;
		model_write(end, take_size(input));
		wire_step(&end->party->anchor);
		settings.memory = UINT64_MAX;
	} else if (kind < 96) {
		model_cut(end->party, kind % 2);
	} else if (kind < 100) {
		model_lose_peer(end->party);
		model_lose_peer(end->party->other);
	} else if (kind < 108) {
		model_kill(end->party);
	} else if (lies) {
		lie(end->party, end, input);
	}
}

void model_step(struct fuzz_input *input, bool lies)
{
	uint8_t kind = fuzz_byte(input) % 64, whose = fuzz_byte(input);
	unsigned pair = whose >= 224 ? BYSTANDERS : VICTIMS;
	struct party *party = &model_parties[pair + whose % 2];
	struct end *end = &party->ends[whose / 2 % MODEL_STREAMS];

	if (kind < 18)
		model_write(end, take_size(input));
	else if (kind < 26)
		model_read(end, take_size(input));
	else if (kind < 38)
		wire_step(&party->anchor);
	else if (kind < 45)
		model_hear(party);
	else if (kind < 51)
		model_offer(end, LINK_WINDOW >> 3 * (fuzz_byte(input) % 5 / 2));
	else if (kind < 54)
		trunk_send_all();
	else if (kind < 56)
		wire_run_jobs();
	else if (kind < 58)
		tick();
	else if (kind < 60)
		model_freeze(end);
	else if (kind < 62)
		model_close(end);
	else if (kind < 63)
		model_close(end), model_close(end->other);
	else if (pair == VICTIMS)
		harm(end, input, lies);
	if (end->link)
		check_offsets(end);
	/* The control channel is never the slow part. */
	for (struct party *each = model_parties; each < model_parties + PARTIES; each++)
		while (each->put - each->taken > MODEL_MESSAGES / 2)
			model_hear(each);
}

/* Whether or not anybody reads. Only a failure that its owner was told of excuses a link. */
static void check_arrival(const struct end *end)
{
	if (!end->link || !end->other->link || !end->addressed || !end->other->addressed)
		return;
	check_offsets(end);
	if (!end->party->harmed)
		fuzz_check(end->woken.state == LINK_UP);
	if (end->woken.state != LINK_DOWN && !end->party->deceived && !end->party->gone)
		fuzz_check(end->link->received == end->other->written);
}

static void for_each_end(void (*act)(struct end *))
{
	for (struct party *party = model_parties; party < model_parties + PARTIES; party++)
		for (unsigned i = 0; i < MODEL_STREAMS; i++)
			act(&party->ends[i]);
}

static void check_unless_harmed(struct end *end)
{
	if (!end->party->harmed)
		check_arrival(end);
}

static void check_and_read(struct end *end)
{
	check_arrival(end);
	model_read(end, SIZE_MAX);
}

static void check_rested(struct end *end)
{
	if (end->link && end->other->link && !end->party->harmed)
		fuzz_check(!end->link->rx_size && (!end->link->tx_size || end->leaving));
}

/* Long enough to find a stall. A silenced trunk that is still connecting would tick until the clock ends it. */
static void pass_time(void)
{
	for (unsigned i = 0; i < MOST_TICKS / 2; i++) {
		model_settle();
		wire_fire_timers();
	}
}

void model_finish(void)
{
	model_settle();
	for_each_end(check_unless_harmed);
	pass_time();
	for_each_end(check_and_read);
	pass_time();
	for_each_end(check_rested);
	for_each_end(model_close);
	for (struct party *party = model_parties; party < model_parties + PARTIES; party++)
		model_lose_peer(party);
	model_rest();
	fuzz_check(!all_trunks.count && !budget_used && !wire_count_carriers());
}
