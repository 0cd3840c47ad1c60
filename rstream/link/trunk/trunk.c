/* A trunk's life: the offer that makes it, the watch over it, and its end. */
#include "rstream/link/trunk/trunk.h"

#include "rstream/base/clock.h"
#include "rstream/base/pool.h"
#include "rstream/base/space.h"
#include "rstream/link/budget.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/transport.h"
#include "rstream/link/trunk/parts.h"

/* The carrier's window, as a power of two. A NIC's is locked memory, of which a user often has only 8 MiB. */
enum { SMALLEST_SHIFT = 16, LOCKED_SHIFT = 18, BUNDLED_SHIFT = 19, LARGEST_SHIFT = 23 };
enum { STALLED_TICKS = 3 };

static const uint64_t TICK = 250 * MILLISECOND, CONNECT_PATIENCE = 35 * SECOND;

_Atomic unsigned trunk_count;
static struct pool trunks = POOL_OF(struct trunk);

/* For a carrier's two rings. Its provider may buffer as much again. */
static bool take_memory(size_t window)
{
	if (!budget_take(2 * window))
		return false;
	if (space_take(4 * window, SPACE_PRIVATE))
		return true;
	budget_give(2 * window);
	return false;
}

static void give_memory(size_t window)
{
	budget_give(2 * window);
	space_give(4 * window, SPACE_PRIVATE);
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
	lock(&trunk->sending.lock);
	lock(&trunk->lock);
	trunk->carrier = NULL;
	unlock(&trunk->lock);
	unlock(&trunk->sending.lock);
	unlock(&trunk->receiving.lock);
	give_memory(carrier->window);
	carrier->ops->close(carrier);
	pages_put(trunk->streams, sizeof *trunk->streams);
	pool_put(&trunks, trunk);
	trunk_count--;
}

static void tell_of(struct trunk_set *set, const uint8_t token[FABRIC_TOKEN_SIZE], enum reason end, uint64_t written)
{
	struct message message = { .type = MESSAGE_TRUNK, .reason = end, .from = written, .bytes = { 0 } };

	memcpy(message.token, token, sizeof message.token);
	set->tell(set, &message);
}

static void tell(struct trunk *trunk)
{
	if (trunk->set)
		tell_of(trunk->set, trunk->invitation.token, trunk->failure, trunk->told);
}

/* Each end says over the control channel how far it has come, and checks that the carrier keeps up with the other. */
static bool watch_for_stall(struct trunk *trunk)
{
	lock(&trunk->lock);
	/* A backlog counts as one more byte, or the loss of the credit that it waits for would go unnoticed. */
	bool waiting = !TAILQ_EMPTY(&trunk->backlog);
	uint64_t appended = trunk->appended + waiting, received = trunk->carrier->received;

	unlock(&trunk->lock);

	bool wrote = appended != trunk->told, behind = received < trunk->promised;

	trunk->told = appended;
	if (wrote)
		tell(trunk);
	trunk->stalled_ticks = behind && received == trunk->arrived ? trunk->stalled_ticks + 1 : 0;
	trunk->arrived = received;
	if (trunk->stalled_ticks > STALLED_TICKS)
		trunk_fail(trunk, REASON_LINK_FAILED);
	return !trunk->failure && (wrote || behind || waiting);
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
	trunk_send(trunk);
	return more;
}

/* Returns whether the trunk lives on. */
static bool settle(struct trunk *trunk)
{
	if (trunk->failure)
		trunk_receive(trunk);
	if (trunk->failure && !trunk->failure_told) {
		trunk->failure_told = true;
		tell(trunk);
	}
	/* The end that follows sees its connection through: the peer may have offered it for more streams by now. */
	if (trunk->links || (trunk->set && (trunk->state == LINK_UP || (!trunk->ours && !trunk->failure))))
		return true;
	destroy(trunk);
	return false;
}

static void on_timer(struct timer *timer)
{
	struct trunk *trunk = container_of(timer, struct trunk, timer);

	/* Before the look, so that what happens after it wakes the trunk again. */
	trunk->awake = false;

	bool connecting = trunk->state == LINK_CONNECTING;
	bool active = watch_for_stall(trunk);

	active |= sweep(trunk);
	if (connecting && clock_now() > trunk->opened_at + CONNECT_PATIENCE)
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
	struct trunk *trunk = pool_get(&trunks);

	if (trunk && !trunk->job.run) {
		trunk->receiving.lock.rank = RANK_TRUNK_RECEIVING;
		trunk->sending.lock.rank = RANK_TRUNK_SENDING;
		trunk->lock.rank = RANK_TRUNK;
		trunk->owner.changed = on_change;
		trunk->job.run = on_job;
	}
	return trunk;
}

/* A thread with a stale pointer reads `carrier` under one of the duties, and nothing else unless that is set. */
static void start(struct trunk *trunk, struct link *carrier, struct trunk_streams *streams)
{
	size_t from = offsetof(struct trunk, streams);

	memset((char *)trunk + from, 0, sizeof *trunk - from);
	TAILQ_INIT(&trunk->backlog);
	trunk->streams = streams;
	trunk->timer.fire = on_timer;
	trunk->opened_at = clock_now();
	trunk->carrier = carrier;
	trunk->awake = true;
	loop_post(&trunk->job);
	trunk_count++;
}

/* Follows the invitation, or else makes one. */
static struct trunk *open_trunk(const struct link_request *stream, unsigned shift,
				const struct fabric_invitation *follow, enum reason *why)
{
	struct trunk_streams *streams = pages_get(sizeof *streams);
	struct trunk *trunk = streams ? new_trunk() : NULL;
	struct fabric_invitation invitation = follow ? *follow : (struct fabric_invitation){ 0 };
	struct link *carrier = NULL;

	*why = REASON_MEMORY;
	if (trunk && take_memory(1U << shift)) {
		struct link_request request = { stream->transport, stream->anchor, 1U << shift,
						&trunk->owner,	   stream->limits, NULL };

		carrier = follow ? fabric_connect(&request, follow, why) : fabric_listen(&request, &invitation, why);
		if (!carrier)
			give_memory(1U << shift);
	}
	if (!carrier) {
		if (trunk)
			pool_put(&trunks, trunk);
		pages_put(streams, sizeof *streams);
		return NULL;
	}
	start(trunk, carrier, streams);
	trunk->transport = *stream->transport;
	trunk->invitation = invitation;
	trunk->ours = !follow;
	trunk->set = stream->trunks;
	trunk->next = trunk->set->first;
	trunk->set->first = trunk;
	return trunk;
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
	return !trunk->failure && !memcmp(&trunk->transport, transport, sizeof *transport);
}

static struct link *join(struct trunk *trunk, const struct link_request *request, enum reason *why)
{
	struct link *link = trunk ? stream_link_open(trunk, request) : NULL;

	if (trunk && !link)
		*why = REASON_MEMORY;
	return link;
}

struct link *trunk_offer(const struct link_request *request, struct message *offer, enum reason *why)
{
	unsigned shift = transport_is_bundled(request->transport)
				 ? most(BUNDLED_SHIFT, __builtin_ctz(request->window) + 1)
				 : LOCKED_SHIFT;
	struct trunk *trunk = request->trunks->first;

	/* One that the peer offered may be gone there before it is up. */
	while (trunk && !(serves(trunk, request->transport) && (trunk->ours || trunk->state == LINK_UP)))
		trunk = trunk->next;
	if (!trunk)
		trunk = open_trunk(request, shift, NULL, why);
	if (trunk) {
		offer->invitation = trunk->invitation;
		offer->trunk_shift = __builtin_ctz(trunk->carrier->window);
		offer->trunk_is_up = trunk->state == LINK_UP;
	}
	return join(trunk, request, why);
}

struct link *trunk_accept(const struct link_request *request, const struct message *offer, enum reason *why)
{
	struct fabric_invitation invitation = offer->invitation;
	struct trunk *trunk = find(request->trunks, invitation.token);

	if (offer->trunk_shift < SMALLEST_SHIFT || offer->trunk_shift > LARGEST_SHIFT) {
		*why = REASON_PEER_BROKEN;
		return NULL;
	}
	/* Once the peer has heard that this trunk has ended, it can offer another. */
	if (trunk ? !serves(trunk, request->transport) : offer->trunk_is_up) {
		if (!trunk)
			tell_of(request->trunks, invitation.token, REASON_LINK_FAILED, 0);
		*why = REASON_UPGRADING;
		return NULL;
	}
	return join(trunk ?: open_trunk(request, offer->trunk_shift, &invitation, why), request, why);
}

void trunk_hear(struct trunk_set *set, const struct message *message)
{
	struct trunk *trunk = find(set, message->token);

	if (!trunk)
		return;
	trunk->promised = message->from;
	if (message->reason) {
		trunk->failure_told = true;
		trunk_fail(trunk, REASON_LINK_FAILED);
	}
	trunk->awake = true;
	loop_post(&trunk->job);
}

void trunk_set_close(struct trunk_set *set)
{
	for (struct trunk *trunk; (trunk = set->first);) {
		leave_set(trunk);
		trunk_drain(trunk);
		loop_post(&trunk->job);
	}
}

void trunk_forget(void)
{
	trunks = (struct pool)POOL_OF(struct trunk);
	trunk_count = 0;
	trunk_forget_unsent();
	stream_link_forget();
}
