#include "tests/trunk/wire.h"

#include "rstream/base/clock.h"
#include "rstream/base/loop.h"
#include "rstream/link/budget.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/link/transport.h"
#include "rstream/protocol/window.h"
#include "tests/fuzz/fuzz.h"

enum { RECEIVES = WINDOW_FEWEST_RECEIVES, WORDS = 16 };

struct carrier {
	struct link link;
	struct window window;
	struct link_owner *owner;
	const struct tuple *end;
	const struct queue_limits *limits;
	struct carrier *next, *peer;
	uint8_t token[FABRIC_TOKEN_SIZE];
	enum link_state state;
	bool follows, paired, silent;
	uint32_t words[WORDS], words_put, words_taken; /* on their way here */
	uint8_t rings[];
};

_Atomic uint64_t budget_used;
static struct carrier *carriers;
static struct job *jobs;
static struct timer *timers;

static struct carrier *carrier_of(struct link *link)
{
	return container_of(link, struct carrier, link);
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
	}
}

static bool publish(struct link *link, size_t length)
{
	struct carrier *self = carrier_of(link);

	if (self->state != LINK_UP)
		return false;
	link->written += length;
	fuzz_check(link->written - self->window.acked <= link->window);
	flush(self);
	return true;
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

static struct carrier *open_carrier(const struct link_request *request, const struct fabric_invitation *invitation)
{
	static const struct link_ops operations = { .publish = publish,
						    .release = release,
						    .refresh_tx = refresh_tx,
						    .refresh_rx = refresh_rx,
						    .close = close_carrier };
	struct carrier *self = calloc(1, sizeof *self + 2 * (size_t)request->window);

	fuzz_check(self);
	self->link = (struct link){ .ops = &operations,
				    .tx_ring = self->rings,
				    .rx_ring = self->rings + request->window,
				    .window = request->window };
	window_init(&self->window, request->window, RECEIVES);
	window_open(&self->window, RECEIVES);
	memcpy(self->token, invitation->token, sizeof self->token);
	self->owner = request->owner;
	self->end = request->anchor;
	self->limits = request->limits;
	self->next = carriers;
	return carriers = self;
}

struct link *fabric_listen(const struct link_request *request, struct fabric_invitation *invitation, enum reason *why)
{
	static uint64_t serial;

	(void)why;
	serial++;
	memcpy(invitation->token, &serial, sizeof serial);
	return &open_carrier(request, invitation)->link;
}

struct link *fabric_connect(const struct link_request *request, const struct fabric_invitation *invitation,
			    enum reason *why)
{
	struct carrier *self = open_carrier(request, invitation);

	(void)why;
	self->follows = true;
	return &self->link;
}

bool transport_is_bundled(const struct transport *transport)
{
	return transport->path == PATH_SOCKETS;
}

/* A token admits one connection. */
static void pair(struct carrier *self)
{
	self->paired = true;
	for (struct carrier *other = carriers; other; other = other->next) {
		if (!other->follows && !other->paired && !memcmp(other->token, self->token, sizeof self->token)) {
			other->paired = true;
			other->peer = self;
			self->peer = other;
		}
	}
}

static bool step(struct carrier *self)
{
	if (self->silent || self->state == LINK_DOWN || (!self->paired && !self->follows))
		return false;
	if (!self->paired)
		pair(self);
	else if (self->state == LINK_CONNECTING && self->peer)
		self->state = LINK_UP;
	else if (self->state == LINK_UP && self->words_taken != self->words_put)
		fuzz_check(window_accept(&self->window, self->words[self->words_taken++ % WORDS]));
	else if (!self->peer || self->peer->state == LINK_DOWN)
		self->state = LINK_DOWN;
	else
		return false;
	flush(self);
	self->owner->changed(self->owner);
	return true;
}

void fabric_drain(struct link *link)
{
	struct carrier *self = carrier_of(link);

	while (!self->silent && self->state == LINK_UP && self->words_taken != self->words_put)
		fuzz_check(window_accept(&self->window, self->words[self->words_taken++ % WORDS]));
	flush(self);
}

bool wire_step(const struct tuple *end)
{
	bool any = false;

	for (struct carrier *self = carriers; self; self = self->next)
		any |= self->end == end && step(self);
	return any;
}

void wire_cut(const struct tuple *end, bool silent)
{
	for (struct carrier *self = carriers; self; self = self->next) {
		if (self->end == end && !silent) {
			self->state = LINK_DOWN;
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
