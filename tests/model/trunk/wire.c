#include "tests/model/trunk/wire.h"

#include "rstream/base/clock.h"
#include "rstream/base/loop.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/protocol/window.h"
#include "tests/fuzz/fuzz.h"

enum { RECEIVES = WINDOW_FEWEST_RECEIVES, WORDS = 1 << 16, KERNEL_BUFFER = 256 << 10 };

struct carrier {
	struct link link;
	struct window window;
	struct link_owner *owner;
	const struct tuple *end;
	const struct queue_limits *limits;
	struct carrier *next, *peer;
	struct link_proofs proofs;
	enum link_state state;
	bool listens, follows, paired, silent;
	bool one_way, dead, revoked, wants_room, room_told;
	uint32_t words[WORDS], words_put, words_pushed, words_taken; /* on their way here */
	uint8_t rings[];
};

static struct carrier *carriers;
static struct job *jobs;
static struct timer *timers;

static struct carrier *carrier_of(struct link *link)
{
	return container_of(link, struct carrier, link);
}

void fabric_push(struct link *link)
{
	struct carrier *peer = carrier_of(link)->peer;

	if (peer)
		peer->words_pushed = peer->words_put;
}

static void flush(struct carrier *self)
{
	struct carrier *peer = self->peer;

	self->window.written = self->link.written;
	self->window.consumed = self->link.consumed;
	for (struct window_message next; self->state == LINK_UP && window_next(&self->window, &next);) {
		window_commit(&self->window, &next);
		if (!peer)
			continue;
		memcpy(peer->link.rx_ring + next.position, self->link.tx_ring + next.position, next.length);
		fuzz_check(peer->words_put - peer->words_taken < WORDS);
		peer->words[peer->words_put++ % WORDS] = next.word;
		if (!self->one_way || !next.length)
			fabric_push(&self->link);
	}
}

static size_t in_kernel(const struct carrier *self)
{
	return self->peer ? self->window.sent - self->peer->window.received : 0;
}

static bool publish(struct link *link, size_t length)
{
	struct carrier *self = carrier_of(link);

	if (self->state != LINK_UP)
		return false;
	link->written += length;
	fuzz_check(link->written - self->window.acked <= link->window);
	flush(self);
	/* Nothing stays in user space. */
	fuzz_check(self->window.sent == link->written && (!self->one_way || in_kernel(self) <= KERNEL_BUFFER));
	return true;
}

bool fabric_room(struct link *link, struct kernel_room *room)
{
	struct carrier *self = carrier_of(link);

	*room = (struct kernel_room){ window_is_clear(&self->window) ? INT32_MAX : 0, INT32_MAX };
	if (self->one_way)
		*room = (struct kernel_room){ KERNEL_BUFFER - in_kernel(self), KERNEL_BUFFER };
	return self->state == LINK_UP && !(self->one_way && self->peer && self->peer->dead);
}

bool fabric_cannot_send(struct link *link)
{
	(void)link;
	return false;
}

void fabric_watch_room(struct link *link, bool wanted)
{
	carrier_of(link)->wants_room = wanted;
	carrier_of(link)->room_told = false;
}

void fabric_revoke_durability(struct link *link)
{
	carrier_of(link)->revoked |= !carrier_of(link)->dead;
}

static bool release(struct link *link, size_t length)
{
	link->consumed += length;
	fuzz_check(link->consumed <= link->received);
	flush(carrier_of(link));
	return true;
}

static void refresh_tx(struct link *link)
{
	link->state = carrier_of(link)->state;
	link->acked = carrier_of(link)->window.acked;
}

static void refresh_rx(struct link *link)
{
	link->state = carrier_of(link)->state;
	link->received = carrier_of(link)->window.received;
}

static void close_carrier(struct link *link)
{
	struct carrier *self = carrier_of(link), **at = &carriers;

	while (*at != self)
		at = &(*at)->next;
	*at = self->next;
	if (self->peer)
		self->peer->peer = NULL;
	free(self);
}

struct link *fabric_open(const struct link_spec *request, const struct link_proofs *proofs, enum reason *why)
{
	static const struct link_ops operations = { .publish = publish,
						    .release = release,
						    .refresh_tx = refresh_tx,
						    .refresh_rx = refresh_rx,
						    .close = close_carrier };
	struct carrier *self = calloc(1, sizeof *self + 2 * (size_t)request->window);

	fuzz_check(self);
	*why = REASON_NONE;
	self->one_way = request->transport->path == PATH_OFI;
	self->link = (struct link){ .ops = &operations,
				    .tx_ring = self->rings,
				    .rx_ring = self->rings + request->window,
				    .window = request->window,
				    .durable = self->one_way };
	window_init(&self->window, request->window, RECEIVES);
	window_open(&self->window, RECEIVES);
	self->window.free_writes = self->one_way;
	self->proofs = *proofs;
	self->owner = request->owner;
	self->end = request->anchor;
	self->limits = request->limits;
	self->next = carriers;
	carriers = self;
	return &self->link;
}

enum reason fabric_listen(struct link *link, uint16_t *port)
{
	carrier_of(link)->listens = true;
	*port = 1;
	return REASON_NONE;
}

void fabric_write_card(struct link *link, struct card *card)
{
	(void)link, (void)card;
}

enum reason fabric_meet(struct link *link, const struct card *card)
{
	(void)link, (void)card;
	return REASON_LINK_FAILED;
}

enum reason fabric_connect(struct link *link, uint16_t port)
{
	fuzz_check(port && !carrier_of(link)->listens && !carrier_of(link)->follows);
	carrier_of(link)->follows = true;
	return REASON_NONE;
}

/* A proof admits one connection. */
static void pair(struct carrier *self)
{
	self->paired = true;
	for (struct carrier *other = carriers; other; other = other->next) {
		if (other->listens && !other->paired && !memcmp(&other->proofs, &self->proofs, sizeof self->proofs)) {
			other->paired = true;
			other->peer = self;
			self->peer = other;
		}
	}
}

static void go_down(struct carrier *self, bool in_order)
{
	self->link.durable = self->one_way && in_order;
	self->state = LINK_DOWN;
}

static bool step(struct carrier *self)
{
	struct carrier *peer = self->peer;

	if (self->silent || self->state == LINK_DOWN || (!self->paired && !self->follows))
		return false;
	if (!self->paired)
		pair(self);
	else if (self->state == LINK_CONNECTING && peer)
		self->state = LINK_UP;
	else if (self->state == LINK_UP && self->words_taken != self->words_pushed)
		fuzz_check(window_accept(&self->window, self->words[self->words_taken++ % WORDS]));
	else if (!peer || peer->state == LINK_DOWN)
		go_down(self, peer && peer->dead && !peer->revoked);
	else if (!self->wants_room || self->room_told)
		return false;
	/* Once for each change at either end stands for the real carrier's polling. */
	else
		self->room_told = true;
	flush(self);
	self->owner->changed(self->owner);
	return true;
}

static bool step_and_note(struct carrier *self)
{
	uint32_t taken = self->words_taken;
	bool stepped = step(self);

	if (taken != self->words_taken && self->peer)
		self->room_told = self->peer->room_told = false;
	return stepped;
}

void fabric_drain(struct link *link)
{
	struct carrier *self = carrier_of(link);

	while (!self->silent && self->state == LINK_UP && self->words_taken != self->words_pushed)
		fuzz_check(window_accept(&self->window, self->words[self->words_taken++ % WORDS]));
	flush(self);
}

void wire_kill(const struct tuple *end)
{
	for (struct carrier *self = carriers; self; self = self->next) {
		if (self->end != end || self->state == LINK_DOWN)
			continue;
		self->dead = true;
		fabric_push(&self->link);
		go_down(self, false);
		self->owner->changed(self->owner);
	}
}

bool wire_listens(const struct tuple *end)
{
	const struct carrier *self = carriers;

	while (self && !(self->end == end && self->listens))
		self = self->next;
	return self;
}

bool wire_shows(const void *bytes, size_t length)
{
	for (const struct carrier *self = carriers; self; self = self->next)
		if (memmem(self->link.rx_ring, self->link.window, bytes, length) ||
		    memmem(&self->proofs, sizeof self->proofs, bytes, length))
			return true;
	return false;
}

bool wire_replay(const struct tuple *end, size_t length)
{
	const struct carrier *self = carriers;

	while (self && self->end != end)
		self = self->next;
	return self && self->link.consumed >= length && self->link.consumed <= self->link.window &&
	       wire_forge(end, 0, self->link.rx_ring + self->link.consumed - length, length);
}

bool wire_step(const struct tuple *end)
{
	bool any = false;

	for (struct carrier *self = carriers; self; self = self->next)
		any |= self->end == end && step_and_note(self);
	return any;
}

void wire_cut(const struct tuple *end, bool silent)
{
	for (struct carrier *self = carriers; self; self = self->next) {
		if (self->end == end && !silent) {
			go_down(self, false);
			self->owner->changed(self->owner);
		} else if (self->end == end && self->peer) {
			self->silent = self->peer->silent = true;
		}
	}
}

bool wire_forge(const struct tuple *end, size_t skip, const void *bytes, size_t length)
{
	for (struct carrier *self = carriers; self; self = self->next) {
		uint64_t offset = self->link.consumed + skip;

		if (self->end != end || !self->peer || self->peer->window.sent < offset + length)
			continue;
		for (size_t i = 0; i < length; i++)
			self->link.rx_ring[(offset + i) % self->link.window] = ((const uint8_t *)bytes)[i];
		return true;
	}
	return false;
}

const struct queue_limits *wire_limits(const struct tuple *end)
{
	const struct carrier *self = carriers;

	while (self && self->end != end)
		self = self->next;
	return self ? self->limits : NULL;
}

unsigned wire_count_carriers(void)
{
	unsigned count = 0;

	for (struct carrier *self = carriers; self; self = self->next)
		count++;
	return count;
}

void loop_post(struct job *job)
{
	if (atomic_exchange(&job->posted, true))
		return;
	job->next = jobs;
	jobs = job;
}

bool wire_run_jobs(void)
{
	bool any = jobs;

	for (struct job *job; (job = jobs); job->run(job)) {
		jobs = job->next;
		job->posted = false;
	}
	return any;
}

static void link_timer(struct timer *timer, struct timer **slot)
{
	*slot = timer;
	if (timer)
		timer->slot = slot;
}

/* Time does not pass here: all timers are due at the next tick. */
void loop_schedule(struct timer *timer, uint64_t due)
{
	if (timer->slot)
		link_timer(timer->sibling, timer->slot);
	timer->slot = NULL;
	if (due == NEVER)
		return;
	link_timer(timers, &timer->sibling);
	link_timer(timer, &timers);
}

bool wire_fire_timers(void)
{
	static struct timer *due;
	bool any = timers;

	link_timer(timers, &due);
	timers = NULL;
	for (struct timer *timer; (timer = due); timer->fire(timer))
		loop_schedule(timer, NEVER);
	return any;
}
