/*
 * The end that called connect. A round asks for one search: at its connection's own port, and then along the row. The
 * searches for one service take turns, and share one back-off, so their number does not multiply the calls.
 */
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/pool.h"
#include "rstream/peer/remote/ports.h"
#include "rstream/peer/remote/search.h"
#include "rstream/peer/remote/socket.h"

enum { CALLS_AT_ONCE = 16 };
/* A round ends after so many ports in a row at which nobody listens. Some look further, for a server with fewer ports.
 */
enum { GAP = 2, WIDE_GAP = 12, WIDE_EVERY = 8 };

/* A call that takes longer goes on, but the round does not wait for it. */
static const uint64_t PATIENCE = 20 * MILLISECOND;
static const uint64_t SHORTEST_PAUSE = MILLISECOND, USUAL_PAUSE = SECOND, LONGEST_PAUSE = 4 * SECOND;
static const uint64_t REMEMBERED_FOR = 2 * SECOND;

struct call_round {
	struct remote_search *search; /* NULL between rounds */
	struct call *awaited;
	unsigned asked, gap; /* ports */
	uint16_t port; /* of the row, the last that was asked */
};

/* A service on another host. It outlasts its searches for a while, so that short connections back off too. */
struct destination {
	LIST_ENTRY(destination) entry;
	struct tuple name; /* but for the local port */
	struct searches searches; /* in the order of their turns */
	struct call_round round;
	struct timer step;
	unsigned rounds;
	bool has_answered;
	enum reason reason;
	uint64_t silent_since, next_round, unused_since;
};

static void note_end(struct call *call);

static struct pool pool = POOL_OF(struct destination);
static struct connector {
	LIST_HEAD(, destination) destinations;
	struct calls calls;
} connector = { .calls = { TAILQ_HEAD_INITIALIZER(connector.calls.oldest_first), 0, CALLS_AT_ONCE, note_end } };

static void count_port(struct call_round *round, bool listens)
{
	round->gap = listens || round->asked == 1 ? 0 : round->gap + 1;
	round->awaited = NULL;
}

static void note_end(struct call *call)
{
	struct destination *destination = call->search ? call->search->destination : NULL;

	if (destination && destination->round.awaited == call) {
		count_port(&destination->round, call->connected);
		loop_schedule(&destination->step, clock_now());
	}
}

static void hear_answer(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);
	struct remote_search *search = call->search;
	struct destination *destination = search->destination;

	(void)events;
	if (!call_receive(call))
		return;

	enum reason verdict = search_read_greeting(call, GREETING_ANSWER);

	if (verdict != REASON_NO_PEER)
		destination->reason = verdict;
	if (verdict) {
		call_end(call);
	} else if (call_send(call, &call->key, 1, GREETING_OPEN)) {
		/* The other searches first try the channel that this one has found. */
		destination->has_answered = true;
		destination->silent_since = clock_now();
		destination->next_round = destination->silent_since + SHORTEST_PAUSE;
		destination->round = (struct call_round){ 0 };
		loop_schedule(&destination->step, destination->next_round);
		search_succeed(search, call);
	}
}

static void send_hello(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);
	const struct keyring *keys = keyring_current();

	source->ready = hear_answer;
	call->connected = !(events & (EPOLLERR | EPOLLHUP));
	if (!call->connected || side_local_name(call->fd, &call->channel) ||
	    !crypto_random(call->handshake.connector_nonce, NONCE_SIZE) || loop_rewatch(call->fd, EPOLLIN, source)) {
		call_end(call);
		return;
	}
	call->handshake.anchor = connection_name_of(&call->search->anchor, true);
	call->handshake.channel = connection_name_of(&call->channel, true);
	call_send(call, keys->keys, keys->count, GREETING_HELLO);
}

static struct call *call_under_way(const struct destination *destination, uint16_t port)
{
	struct call *call = TAILQ_FIRST(&connector.calls.oldest_first);

	while (call && (call->search->destination != destination || call->channel.peer_port != port))
		call = TAILQ_NEXT(call, entry);
	return call;
}

static struct call *call_port(struct remote_search *search, uint16_t port)
{
	int fd = side_connect(&search->anchor, port);

	if (fd < 0) {
		search->destination->reason = search_reason_of_error(fd);
		return NULL;
	}

	struct call *call = call_start(&connector.calls, fd, EPOLLOUT, send_hello);

	if (call) {
		call->search = search;
		call->channel = (struct tuple){ .peer = search->anchor.peer, .peer_port = port };
	}
	return call;
}

static void ask_next_port(struct destination *destination, uint64_t now)
{
	struct call_round *round = &destination->round;
	const struct tuple *anchor = &round->search->anchor;

	if (round->asked++)
		round->port = ports_after(round->port);

	uint16_t port = round->port ?: ports_own(anchor->local_port);
	const struct call *earlier = call_under_way(destination, port);

	/* A range may include the service's own port. */
	if (!earlier && port != anchor->peer_port)
		round->awaited = call_port(round->search, port);
	if (!round->awaited)
		count_port(round, earlier ? earlier->connected : port == anchor->peer_port);
	loop_schedule(&destination->step, round->awaited ? now + PATIENCE : now);
}

static void begin_round(struct destination *destination)
{
	struct remote_search *search = TAILQ_FIRST(&destination->searches);

	TAILQ_REMOVE(&destination->searches, search, entry);
	TAILQ_INSERT_TAIL(&destination->searches, search, entry);
	destination->round = (struct call_round){ .search = search };
	destination->rounds++;
}

static void end_round(struct destination *destination, uint64_t now)
{
	uint64_t silence = now - destination->silent_since;
	uint64_t longest = least(most(silence / 16, USUAL_PAUSE), LONGEST_PAUSE);

	destination->round = (struct call_round){ 0 };
	destination->next_round = now + least(most(silence, SHORTEST_PAUSE), longest);
	loop_schedule(&destination->step, destination->next_round);
}

static void take_step(struct timer *timer)
{
	struct destination *destination = container_of(timer, struct destination, step);
	struct call_round *round = &destination->round;
	uint64_t now = clock_now();

	if (round->awaited)
		count_port(round, round->awaited->connected);
	if (!round->search)
		begin_round(destination);
	if (round->asked > ports_row_length() || round->gap >= (destination->rounds % WIDE_EVERY ? GAP : WIDE_GAP))
		end_round(destination, now);
	else
		ask_next_port(destination, now);
}

static struct destination *destination_of(const struct tuple *anchor, uint64_t now)
{
	struct destination *found = NULL;
	struct tuple name = *anchor;

	name.local_port = 0;
	for (struct destination *each = LIST_FIRST(&connector.destinations), *next; each; each = next) {
		next = LIST_NEXT(each, entry);
		if (TAILQ_EMPTY(&each->searches) && now > each->unused_since + REMEMBERED_FOR) {
			LIST_REMOVE(each, entry);
			pool_put(&pool, each);
		} else if (memcmp(&each->name, &name, sizeof name) == 0) {
			found = each;
		}
	}
	if (found || !(found = pool_get(&pool)))
		return found;
	*found = (struct destination){ .name = name, .step.fire = take_step, .silent_since = now, .next_round = now };
	TAILQ_INIT(&found->searches);
	LIST_INSERT_HEAD(&connector.destinations, found, entry);
	return found;
}

bool connector_start(struct remote_search *search)
{
	uint64_t now = clock_now();
	struct destination *destination = destination_of(&search->anchor, now);

	if (!destination)
		return false;
	search->destination = destination;
	TAILQ_INSERT_HEAD(&destination->searches, search, entry);
	/* A service that has answered once runs fabsock, and a new stream may lead to another of its processes. */
	if (destination->has_answered) {
		destination->silent_since = now;
		destination->next_round = least(destination->next_round, now + SHORTEST_PAUSE);
	}
	if (!destination->round.search)
		loop_schedule(&destination->step, destination->next_round);
	return true;
}

void connector_stop(struct remote_search *search)
{
	struct destination *destination = search->destination;
	uint64_t now = clock_now();

	for (struct call *call = TAILQ_FIRST(&connector.calls.oldest_first), *next; call; call = next) {
		next = TAILQ_NEXT(call, entry);
		if (call->search == search)
			call_end(call);
	}
	if (destination->round.search == search)
		end_round(destination, now);
	TAILQ_REMOVE(&destination->searches, search, entry);
	destination->unused_since = now;
	if (TAILQ_EMPTY(&destination->searches))
		loop_schedule(&destination->step, NEVER);
}

enum reason connector_reason(const struct remote_search *search)
{
	return search->destination->reason;
}

void connector_forget(void)
{
	connector = (struct connector){ .calls = { TAILQ_HEAD_INITIALIZER(connector.calls.oldest_first), 0,
						   CALLS_AT_ONCE, note_end } };
}
