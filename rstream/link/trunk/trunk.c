/* A trunk's life: the offer that makes it, the watch over it, and its end. */
#include "rstream/link/trunk/trunk.h"

#include "rstream/base/clock.h"
#include "rstream/base/crypto.h"
#include "rstream/base/pool.h"
#include "rstream/link/budget.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/trunk/buffer.h"
#include "rstream/link/trunk/parts.h"

/* The carrier's window, as a power of two. */
enum { SMALLEST_SHIFT = 16, LARGEST_SHIFT = __builtin_ctz(LINK_LARGEST_RING) };
/* How long nothing may come: of what the peer has announced, from a peer that has gone, and on the channel. */
enum { STALLED_TICKS = 4, DRAINING_TICKS = 12, SILENT_TICKS = 8 };

static const uint64_t TICK = 250 * MILLISECOND, CONNECT_PATIENCE = 35 * SECOND;

/* For a carrier's two rings. Its provider may buffer as much again. */
static bool take_memory(size_t window)
{
	return budget_take_private(2 * window, 4 * window);
}

static void give_memory(size_t window)
{
	budget_give_private(2 * window, 4 * window);
}

static void leave_set(struct trunk *trunk)
{
	if (!trunk->set)
		return;

	struct trunk **at = &trunk->set->first;

	while (*at != trunk)
		at = &(*at)->next;
	*at = trunk->next;
	trunk->set = NULL;
}

/* Its job may still be posted, and a thread may still come by: both find no carrier. */
static void destroy(struct trunk *trunk)
{
	struct link *carrier = trunk->carrier;

	leave_set(trunk);
	loop_schedule(&trunk->timer, NEVER);
	lock(&trunk->receiving.lock);
	lock(&trunk->lock);
	trunk->carrier = NULL;
	unlock(&trunk->lock);
	unlock(&trunk->receiving.lock);
	give_memory(carrier->window);
	carrier->ops->close(carrier);
	trunk_keys_free(trunk->keys);
	pages_put(trunk->streams, sizeof *trunk->streams);
	pool_put(&all_trunks.pool, trunk);
	all_trunks.count--;
}

static void tell_of(struct trunk_set *set, const uint8_t token[FABRIC_TOKEN_SIZE], struct message message)
{
	message.type = MESSAGE_TRUNK;
	memcpy(message.token, token, sizeof message.token);
	set->tell(set, &message);
}

/* Of all the reasons for an end, only this one means the same to the peer. */
static enum reason shared_reason(enum reason why)
{
	return why == REASON_VERSION ? why : REASON_LINK_FAILED;
}

static void tell_of_end(struct trunk_set *set, const uint8_t token[FABRIC_TOKEN_SIZE], enum reason why)
{
	tell_of(set, token, (struct message){ .reason = shared_reason(why), .bytes = { 0 } });
}

static void tell_address(struct trunk *trunk, uint16_t port)
{
	struct message message = { .number = port, .bytes = { 0 } };

	fabric_write_card(trunk->carrier, &message.card);
	tell_of(trunk->set, trunk->invitation.token, message);
}

/* Each end says over the control channel how far it has come, and checks that the carrier keeps up with the other. */
static bool watch_for_stall(struct trunk *trunk)
{
	struct trunk_watch *watch = &trunk->watch;

	lock(&trunk->lock);
	/* A stream that waits counts as one more byte, or the loss of the credit that it waits for would go unnoticed.
	 */
	bool waiting = trunk_first_waiting(trunk);
	uint64_t written = trunk->carrier->written + waiting, opened = load_relaxed(&trunk->opened);

	unlock(&trunk->lock);

	/* The kernel of a peer that has died sends its last frames, and then a FIN. */
	bool draining = !trunk->set && trunk->durable, behind = draining || opened < watch->promised;

	watch->ticks_since_told = written == watch->told ? least(watch->ticks_since_told + 1, SILENT_TICKS) : 0;
	if (written != watch->told && trunk->set && !trunk->failure)
		tell_of(trunk->set, trunk->invitation.token, (struct message){ .from = written, .bytes = { 0 } });
	watch->told = written;
	watch->stalled_ticks = behind && opened == watch->opened ? watch->stalled_ticks + 1 : 0;
	watch->opened = opened;
	if (watch->stalled_ticks >= (draining ? DRAINING_TICKS : STALLED_TICKS))
		trunk_fail(trunk, REASON_LINK_FAILED);
	return !trunk->failure && (!watch->ticks_since_told || behind || waiting);
}

/* A firewall that drops the carrier's packets may drop the channel's too, and the peer then sees no stall. */
static bool watch_channel(struct trunk *trunk)
{
	struct trunk_watch *watch = &trunk->watch;

	if (!trunk->set || !trunk->set->silence || trunk->failure)
		return false;

	uint64_t silence = trunk->set->silence(trunk->set);

	watch->silent_ticks = silence ? watch->silent_ticks + 1 : 0;
	if (watch->silent_ticks > SILENT_TICKS && silence >= SILENT_TICKS * TICK)
		trunk_fail(trunk, REASON_LINK_FAILED);
	/* What this host's own firewall drops shows only once the kernel probes. */
	return silence || watch->ticks_since_told < 2;
}

static bool sweep(struct trunk *trunk)
{
	bool more = false;

	for (uint32_t word = 0; word * 64 < trunk->slots_used; word++) {
		for (uint64_t marks = trunk->streams->to_sweep[word]; marks; marks &= marks - 1) {
			struct stream_link *self = trunk_lock_slot(trunk, word * 64 + __builtin_ctzll(marks));

			if (self) {
				stream_link_sweep(self);
				unlock(self->owner->lock);
			} else {
				trunk->streams->to_sweep[word] &= ~(marks & -marks);
			}
		}
		more |= trunk->streams->to_sweep[word];
	}
	return more;
}

/* Returns whether the trunk lives on. */
static bool settle(struct trunk *trunk)
{
	if (trunk->failure)
		trunk_receive(trunk);
	if (trunk->retired && !trunk->retirement_told) {
		trunk->retirement_told = true;
		trunk_tell_streams(trunk);
	}

	/* The end that listens waits for its connection: the peer may have offered it for more streams by now. */
	bool usable = !trunk->retired && (trunk->state == LINK_UP || (!trunk->ours && !trunk->failure));
	bool lives = trunk->links || (trunk->set && usable);

	if ((trunk->failure || !lives) && trunk->set && !trunk->failure_told && !trunk->ended_in_order) {
		trunk->failure_told = true;
		tell_of_end(trunk->set, trunk->invitation.token, trunk->failure);
	}
	if (!lives)
		destroy(trunk);
	return lives;
}

static void on_timer(struct timer *timer)
{
	struct trunk *trunk = container_of(timer, struct trunk, timer);

	/* Before the look, so that what happens after it wakes the trunk again. */
	trunk->awake = false;

	bool connecting = trunk->state == LINK_CONNECTING;
	bool active = watch_for_stall(trunk);

	active |= watch_channel(trunk);
	active |= sweep(trunk);
	if (connecting && clock_now() > trunk->began + CONNECT_PATIENCE)
		trunk_fail(trunk, REASON_LINK_FAILED);
	if (settle(trunk) && (active || connecting)) {
		trunk->awake = true;
		loop_schedule(timer, clock_now() + TICK);
	}
}

static void on_job(struct job *job)
{
	struct trunk *trunk = container_of(job, struct trunk, job);

	/* The first tick is at once, so that a partition shows on the control channel without delay. */
	if (trunk->carrier && settle(trunk) && !trunk->timer.slot)
		loop_schedule(&trunk->timer, 0);
}

static void on_change(struct link_owner *owner)
{
	trunk_receive(container_of(owner, struct trunk, owner));
}

static struct trunk *new_trunk(void)
{
	struct trunk *trunk = pool_get(&all_trunks.pool);

	if (trunk && !trunk->job.run) {
		trunk->receiving.lock.rank = RANK_TRUNK_RECEIVING;
		trunk->lock.rank = RANK_TRUNK;
		trunk->owner.changed = on_change;
		trunk->job.run = on_job;
	}
	return trunk;
}

/* A thread with a stale pointer reads `carrier` under one of the locks, and nothing else unless that is set. */
static void start(struct trunk *trunk, struct link *carrier, struct trunk_streams *streams, struct trunk_keys *keys)
{
	size_t from = offsetof(struct trunk, streams);

	memset((char *)trunk + from, 0, sizeof *trunk - from);
	TAILQ_INIT(&trunk->out.overdue);
	TAILQ_INIT(&trunk->out.waiting);
	trunk->streams = streams;
	trunk->keys = keys;
	trunk->durable = carrier->durable;
	trunk->timer.fire = on_timer;
	trunk->began = clock_now();
	trunk->carrier = carrier;
	trunk->awake = true;
	loop_post(&trunk->job);
	all_trunks.count++;
}

/* The token itself is shown only on this host, by a process that has no libsodium loaded for a seal. */
static struct link_proofs derive_proofs(const struct trunk_keying *keying, const uint8_t token[FABRIC_TOKEN_SIZE],
					bool sealed)
{
	static const struct key none;
	struct link_proofs proofs;
	uint8_t *each[] = { proofs.requests[0], proofs.requests[1], proofs.answer };

	for (size_t i = 0; i < ARRAY_LENGTH(each); i++) {
		if (sealed || keying->secret)
			crypto_hash(each[i], FABRIC_TOKEN_SIZE, keying->secret ?: &none, i, token, FABRIC_TOKEN_SIZE);
		else
			memcpy(each[i], token, FABRIC_TOKEN_SIZE);
	}
	return proofs;
}

/* Takes over the keys. */
static struct trunk *open_trunk(const struct link_spec *stream, unsigned shift,
				const struct fabric_invitation *invitation, struct trunk_keys *keys, enum reason *why)
{
	struct trunk_streams *streams = pages_get(sizeof *streams);
	struct trunk *trunk = streams ? new_trunk() : NULL;
	struct link *carrier = NULL;

	*why = REASON_MEMORY;
	if (trunk && take_memory(1U << shift)) {
		struct link_spec request = { stream->transport, stream->anchor, 1U << shift,
					     &trunk->owner,	stream->limits, NULL };
		struct link_proofs proofs = derive_proofs(&stream->trunks->keying, invitation->token, keys);

		carrier = fabric_open(&request, &proofs, why);
		if (!carrier)
			give_memory(1U << shift);
	}
	if (!carrier) {
		if (trunk)
			pool_put(&all_trunks.pool, trunk);
		pages_put(streams, sizeof *streams);
		trunk_keys_free(keys);
		return NULL;
	}
	start(trunk, carrier, streams, keys);
	trunk->transport = *stream->transport;
	trunk->invitation = *invitation;
	trunk->set = stream->trunks;
	trunk->next = trunk->set->first;
	trunk->set->first = trunk;
	return trunk;
}

static struct trunk *propose(const struct link_spec *stream, unsigned shift, enum reason *why)
{
	struct fabric_invitation invitation = { 0 };
	struct trunk_keys *keys;

	*why = crypto_random(invitation.token, sizeof invitation.token)
		       ? trunk_keys_propose(&stream->trunks->keying, &invitation.terms, &keys)
		       : REASON_LINK_FAILED;

	struct trunk *trunk = *why ? NULL : open_trunk(stream, shift, &invitation, keys, why);

	if (trunk)
		trunk->ours = true;
	return trunk;
}

/* The end that is offered a trunk has accepted the anchor, so it listens, and says where. */
static struct trunk *follow(const struct link_spec *stream, const struct message *offer, enum reason *why)
{
	struct fabric_invitation invitation = offer->invitation;
	struct trunk_keys *keys;
	uint16_t port;

	*why = offer->trunk_is_up ? REASON_UPGRADING
				  : trunk_keys_follow(&stream->trunks->keying, &invitation.terms, &keys);

	struct trunk *trunk = *why ? NULL : open_trunk(stream, offer->trunk_shift, &invitation, keys, why);

	if (trunk && !(*why = fabric_listen(trunk->carrier, &port))) {
		tell_address(trunk, port);
		return trunk;
	}
	/* Its job destroys it, with no stream's lock held. */
	if (trunk)
		trunk_fail(trunk, *why);
	/* Once the peer has heard that this trunk has ended, it can offer another. */
	if (*why == REASON_UPGRADING)
		tell_of_end(stream->trunks, invitation.token, *why);
	return NULL;
}

static struct trunk *find(const struct trunk_set *set, const uint8_t token[FABRIC_TOKEN_SIZE])
{
	struct trunk *trunk = set->first;

	while (trunk && memcmp(trunk->invitation.token, token, FABRIC_TOKEN_SIZE) != 0)
		trunk = trunk->next;
	return trunk;
}

static bool serves(const struct trunk *trunk, const struct transport *transport)
{
	return !trunk->failure && !trunk->retired && !memcmp(&trunk->transport, transport, sizeof *transport);
}

bool trunk_exists(const struct trunk_set *set, const struct transport *transport)
{
	const struct trunk *trunk = set->first;

	while (trunk && !serves(trunk, transport))
		trunk = trunk->next;
	return trunk;
}

static struct link *join(struct trunk *trunk, const struct link_spec *request, enum reason *why)
{
	struct link *link = trunk ? stream_link_open(trunk, request) : NULL;

	if (trunk && !link)
		*why = REASON_MEMORY;
	return link;
}

struct link *trunk_offer(const struct link_spec *request, struct message *offer, enum reason *why)
{
	struct trunk *trunk = request->trunks->first;

	/* One that the peer offered may be gone there before it is up. */
	while (trunk && !(serves(trunk, request->transport) && (trunk->ours || trunk->state == LINK_UP)))
		trunk = trunk->next;
	if (!trunk)
		trunk = propose(request, offer->trunk_shift, why);
	if (trunk) {
		offer->invitation = trunk->invitation;
		offer->trunk_shift = __builtin_ctz(trunk->carrier->window);
		offer->trunk_is_up = trunk->state == LINK_UP;
	}
	return join(trunk, request, why);
}

struct link *trunk_accept(const struct link_spec *request, const struct message *offer, enum reason *why)
{
	struct trunk *trunk = find(request->trunks, offer->invitation.token);

	if (offer->trunk_shift < SMALLEST_SHIFT || offer->trunk_shift > LARGEST_SHIFT) {
		*why = REASON_PEER_BROKEN;
		return NULL;
	}
	if (trunk && !serves(trunk, request->transport)) {
		*why = REASON_UPGRADING;
		return NULL;
	}
	return join(trunk ?: follow(request, offer, why), request, why);
}

static void connect_to(struct trunk *trunk, uint32_t port)
{
	if (!trunk->ours || trunk->has_address || trunk->failure)
		return;
	trunk->has_address = true;

	enum reason why = port > UINT16_MAX ? REASON_PEER_BROKEN : fabric_connect(trunk->carrier, port);

	if (why)
		trunk_fail(trunk, why);
}

static void meet(struct trunk *trunk, const struct card *card)
{
	if (trunk->has_address || trunk->failure)
		return;
	trunk->has_address = true;

	enum reason why = fabric_meet(trunk->carrier, card);

	if (why)
		trunk_fail(trunk, why);
	else if (trunk->ours)
		tell_address(trunk, 0);
}

void trunk_hear(struct trunk_set *set, const struct message *message)
{
	struct trunk *trunk = find(set, message->token);

	if (!trunk)
		return;
	if (message->number)
		connect_to(trunk, message->number);
	else if (message->card.version)
		meet(trunk, &message->card);
	trunk->watch.promised = message->from;
	if (message->reason) {
		trunk->failure_told = true;
		trunk_fail(trunk, shared_reason(message->reason));
	}
	trunk->awake = true;
	loop_post(&trunk->job);
}

void trunk_set_close(struct trunk_set *set)
{
	for (struct trunk *trunk; (trunk = set->first);) {
		leave_set(trunk);
		trunk_drain(trunk);
		trunk->watch.stalled_ticks = 0;
		loop_post(&trunk->job);
	}
}

void trunk_forget(void)
{
	all_trunks = (struct trunks){ .pool = POOL_OF(struct trunk), .link_pool = POOL_OF(struct stream_link) };
	buffer_forget();
}
