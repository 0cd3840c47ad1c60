/* The end that called accept: it listens at one side port for all its searches, and answers the hellos that name one.
 */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/sys.h"
#include "rstream/peer/remote/ports.h"
#include "rstream/peer/remote/search.h"
#include "rstream/peer/remote/socket.h"

enum { WAITING_CALLS = 8 };

static const uint64_t TEND_EVERY = 250 * MILLISECOND, TURN = 2 * SECOND;

/* The listener of all searches from one local address. It lasts as long as they do. */
struct station {
	LIST_ENTRY(station) entry;
	struct searches searches;
	struct tuple name; /* the local address and the listener's port */
	int listener;
	int place; /* in the row; -1 at a connection's own port */
	uint64_t opened_at;
	enum reason obstacle; /* to listening */
	struct source callers;
	struct timer tending;
	struct calls silent, answered; /* so that callers without the key displace nobody who has it */
};

static struct pool pool = POOL_OF(struct station);
static struct acceptor {
	LIST_HEAD(, station) stations;
	uint8_t mark[MARK_SIZE];
	bool marked;
} acceptor;

static bool make_nonce(uint8_t nonce[NONCE_SIZE])
{
	acceptor.marked = acceptor.marked || crypto_random(acceptor.mark, sizeof acceptor.mark);
	return acceptor.marked && crypto_random(mempcpy(nonce, acceptor.mark, MARK_SIZE), NONCE_SIZE - MARK_SIZE);
}

static struct remote_search *next_from(struct remote_search *search, const struct in6_addr *peer)
{
	while (search && !IN6_ARE_ADDR_EQUAL(&search->anchor.peer, peer))
		search = TAILQ_NEXT(search, entry);
	return search;
}

static bool is_named(const struct remote_search *search, const struct connection_name *name)
{
	struct connection_name ours = connection_name_of(&search->anchor, false);

	return memcmp(&ours, name, sizeof ours) == 0;
}

/* The search that the caller names; failing that, one from the same port, whose name may have been translated. */
static struct remote_search *find_search(struct station *station, const struct call *call)
{
	const struct connection_name *name = &call->handshake.anchor;
	struct remote_search *search = TAILQ_FIRST(&station->searches), *similar = NULL;

	for (; (search = next_from(search, &call->channel.peer)); search = TAILQ_NEXT(search, entry)) {
		if (search->anchor.peer_port != ntohs(name->connector_port))
			continue;
		if (is_named(search, name))
			return search;
		similar = search;
	}
	return similar;
}

static void hear_open(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);

	(void)events;
	if (!call_receive(call))
		return;

	struct remote_search *search = find_search(container_of(call->list, struct station, answered), call);

	if (search && is_named(search, &call->handshake.anchor) &&
	    !handshake_read(&call->handshake, &call->key, GREETING_OPEN, &call->heard, call->heard_length))
		search_succeed(search, call);
	else
		call_end(call);
}

static void refuse(struct call *call, enum reason reason)
{
	if (reason == REASON_NO_PEER ||
	    call_send(call, NULL, 0, reason == REASON_NAT ? GREETING_TRANSLATED : GREETING_REFUSAL))
		call_end(call);
}

/* Another version's hello does not say which stream it is about. */
static void note_version(struct station *station, const struct in6_addr *peer)
{
	for (struct remote_search *each = TAILQ_FIRST(&station->searches); (each = next_from(each, peer));
	     each = TAILQ_NEXT(each, entry))
		each->hint = REASON_VERSION;
}

static enum reason judge_hello(struct station *station, struct call *call)
{
	call->handshake = (struct handshake){ .anchor = call->heard.head.anchor,
					      .channel = connection_name_of(&call->channel, false) };

	enum reason verdict = search_read_greeting(call, GREETING_HELLO);

	if (verdict == REASON_VERSION)
		note_version(station, &call->channel.peer);
	if (verdict == REASON_VERSION || verdict == REASON_NO_PEER)
		return verdict;

	struct remote_search *search = find_search(station, call);

	if (!search)
		return REASON_NO_PEER;
	if (!verdict && !is_named(search, &call->handshake.anchor))
		verdict = REASON_NAT;
	search->hint = verdict;
	return verdict;
}

static void hear_hello(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);
	struct station *station = container_of(call->list, struct station, silent);

	(void)events;
	if (!call_receive(call))
		return;

	enum reason verdict = judge_hello(station, call);

	if (verdict || !make_nonce(call->handshake.acceptor_nonce)) {
		refuse(call, verdict ?: REASON_NO_PEER);
	} else if (call_send(call, &call->key, 1, GREETING_ANSWER)) {
		source->ready = hear_open;
		call_move(call, &station->answered);
	}
}

/* The listener is edge-triggered and armed again here: a caller that there is no descriptor for must not spin the loop.
 */
static void take_caller(struct source *source, uint32_t events)
{
	struct station *station = container_of(source, struct station, callers);
	struct tuple channel = station->name;
	int fd = side_accept(station->listener, &channel);

	if (fd >= 0 || fd == -ECONNABORTED)
		loop_rewatch(station->listener, EPOLLIN | EPOLLET, source);
	station->obstacle = sys_lacks_descriptors(fd) ? REASON_DESCRIPTORS : REASON_NONE;
	if (fd < 0 || !next_from(TAILQ_FIRST(&station->searches), &channel.peer)) {
		hidden_close(&fd);
		return;
	}

	struct call *call = call_start(&station->silent, fd, EPOLLIN, hear_hello);

	if (call) {
		call->channel = channel;
		hear_hello(&call->source, events);
	}
}

/* The old listener goes only if there is a new one. */
static int move_to(struct station *station, uint16_t port, int place)
{
	int fd = side_listen(&station->name, port);

	if (fd < 0)
		return fd;
	loop_drop(&station->listener, &station->callers);

	int error = loop_watch(fd, EPOLLIN | EPOLLET, &station->callers);

	if (error)
		hidden_close(&fd);
	station->listener = fd;
	station->name.local_port = port;
	station->place = place;
	station->opened_at = clock_now();
	return error;
}

static int join_row(struct station *station)
{
	int error = -EADDRINUSE;
	uint16_t port = 0;

	for (int place = 0; place < (int)ports_row_length() && error == -EADDRINUSE; place++) {
		port = ports_after(port);
		if (station->listener >= 0 && port == station->name.local_port) {
			station->place = place;
			return 0;
		}
		error = move_to(station, port, place);
	}
	return error;
}

static void take_port(struct station *station)
{
	const struct remote_search *first = TAILQ_FIRST(&station->searches);
	bool alone = !TAILQ_NEXT(first, entry) && station->listener < 0;
	int error = alone && !move_to(station, ports_own(first->anchor.peer_port), -1) ? 0 : join_row(station);

	station->obstacle = error ? search_reason_of_error(error) : REASON_NONE;
}

static bool is_in_row(const struct station *station)
{
	return station->listener >= 0 && station->place >= 0;
}

/* Callers give up at a gap in the row, so gaps are closed. Where the row is full, processes share its last place. */
static void tend(struct timer *timer)
{
	struct station *station = container_of(timer, struct station, tending);
	uint64_t now = clock_now();

	loop_schedule(timer, now + TEND_EVERY);
	if (station->listener < 0 ||
	    (station->obstacle && !is_in_row(station) && TAILQ_NEXT(TAILQ_FIRST(&station->searches), entry))) {
		take_port(station);
		return;
	}
	while (is_in_row(station) && station->place &&
	       !move_to(station, ports_before(station->name.local_port), station->place - 1))
		continue;
	if (station->place == (int)ports_row_length() - 1 && now > station->opened_at + TURN) {
		loop_drop(&station->listener, &station->callers);
		loop_schedule(timer, now + 2 * TEND_EVERY);
	} else if (station->obstacle == REASON_DESCRIPTORS && station->listener >= 0) {
		loop_rewatch(station->listener, EPOLLIN | EPOLLET, &station->callers);
	}
}

static struct station *open_station(const struct tuple *anchor)
{
	struct station *station = pool_get(&pool);

	if (!station)
		return NULL;
	*station =
		(struct station){ .name = *anchor, .listener = -1, .callers.ready = take_caller, .tending.fire = tend };
	TAILQ_INIT(&station->searches);
	calls_init(&station->silent, WAITING_CALLS);
	calls_init(&station->answered, WAITING_CALLS);
	LIST_INSERT_HEAD(&acceptor.stations, station, entry);
	loop_schedule(&station->tending, clock_now() + TEND_EVERY);
	return station;
}

bool acceptor_start(struct remote_search *search)
{
	const struct tuple *anchor = &search->anchor;
	struct station *station = LIST_FIRST(&acceptor.stations);

	while (station &&
	       !(IN6_ARE_ADDR_EQUAL(&station->name.local, &anchor->local) && station->name.scope == anchor->scope))
		station = LIST_NEXT(station, entry);

	bool is_new = !station;

	search->station = station = station ?: open_station(anchor);
	if (!station)
		return false;
	TAILQ_INSERT_HEAD(&station->searches, search, entry);
	if (is_new || (station->listener >= 0 && !is_in_row(station) && !station->obstacle))
		take_port(station);
	return true;
}

void acceptor_stop(struct remote_search *search)
{
	struct station *station = search->station;

	TAILQ_REMOVE(&station->searches, search, entry);
	if (!TAILQ_EMPTY(&station->searches))
		return;
	calls_end(&station->silent);
	calls_end(&station->answered);
	loop_drop(&station->listener, &station->callers);
	loop_schedule(&station->tending, NEVER);
	LIST_REMOVE(station, entry);
	pool_put(&pool, station);
}

enum reason acceptor_reason(const struct remote_search *search)
{
	return search->hint ?: search->station->obstacle;
}

void acceptor_forget(void)
{
	acceptor = (struct acceptor){ 0 };
}
