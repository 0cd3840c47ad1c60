/* The end that called accept: it sends hellos to the peer's port on UDP, and takes the call that answers one. */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/hidden.h"
#include "rstream/base/pool.h"
#include "rstream/base/secret.h"
#include "rstream/base/settings.h"
#include "rstream/peer/remote/search.h"
#include "rstream/peer/remote/socket.h"

enum { WAITING_CALLS = 8, PORTS_AT_ONCE = 64 };

/* The two sockets of all searches from one local address. It lasts as long as they do. */
struct station {
	LIST_ENTRY(station) entry;
	LIST_HEAD(, remote_search) searches;
	struct tuple name; /* the local address and the listener's port */
	int listener, udp;
	struct source callers, refusals;
	struct calls calls;
};

static LIST_HEAD(, station) stations;
static struct pool pool = POOL_OF(struct station);
static uint8_t mark[MARK_SIZE];
static bool marked;

static bool renew_nonce(struct remote_search *search)
{
	uint8_t *nonce = search->handshake.acceptor_nonce;

	marked = marked || crypto_random(mark, sizeof mark);
	return marked && crypto_random(mempcpy(nonce, mark, MARK_SIZE), NONCE_SIZE - MARK_SIZE);
}

static struct remote_search *find_search(const struct station *station, const struct connection_name *anchor)
{
	struct remote_search *search = LIST_FIRST(&station->searches);

	while (search && memcmp(&search->handshake.anchor, anchor, sizeof *anchor) != 0)
		search = LIST_NEXT(search, entry);
	return search;
}

static bool is_awaited(const struct station *station, const struct in6_addr *peer)
{
	struct remote_search *search = LIST_FIRST(&station->searches);

	while (search && !IN6_ARE_ADDR_EQUAL(&search->anchor.peer, peer))
		search = LIST_NEXT(search, entry);
	return search;
}

static bool is_genuine(const struct remote_search *search, struct call *call, struct handshake *handshake)
{
	const struct key *key;

	*handshake = search->handshake;
	handshake->channel = connection_name_of(&call->channel, false);
	if (!IN6_ARE_ADDR_EQUAL(&call->channel.peer, &search->anchor.peer) ||
	    search_read_greeting(handshake, GREETING_OPEN, &call->heard, sizeof call->heard, &key))
		return false;
	secret_copy(&call->key, key, sizeof *key);
	return true;
}

static void hear_open(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);
	struct handshake handshake;

	(void)events;
	if (!call_receive(call))
		return;

	struct remote_search *search =
		find_search(container_of(call->list, struct station, calls), &call->heard.anchor);

	/* A nonce serves once, so an open cannot be replayed. */
	if (!search || !is_genuine(search, call, &handshake) || !renew_nonce(search)) {
		call_end(call);
	} else if (call_send(call, &handshake, GREETING_ACCEPT)) {
		loop_schedule(&search->retry, clock_now() + SECOND);
		search_succeed(search, call, &handshake);
	}
}

/*
 * One caller for each turn, because serving it may close the station. The listener is edge-triggered and armed again
 * here: a caller that there is no descriptor for must not spin the loop.
 */
static void take_caller(struct source *source, uint32_t events)
{
	struct station *station = container_of(source, struct station, callers);
	struct tuple channel = station->name;
	int fd = side_accept(station->listener, &channel);

	if (fd >= 0 || fd == -ECONNABORTED)
		loop_rewatch(station->listener, EPOLLIN | EPOLLET, source);
	if (fd < 0 || !is_awaited(station, &channel.peer)) {
		hidden_close(&fd);
		return;
	}

	struct call *call = call_start(&station->calls, fd, EPOLLIN, hear_open);

	if (call) {
		call->channel = channel;
		hear_open(&call->source, events);
	}
}

static void receive_refusals(struct source *source, uint32_t events)
{
	struct station *station = container_of(source, struct station, refusals);

	(void)events;
	for (int i = 0; i < SEARCH_BATCH; i++) {
		struct greeting_head head;
		struct tuple from;
		long length = side_receive_from(station->udp, &head, sizeof head, &from);

		if (length < 0)
			return;
		for (struct remote_search *each = LIST_FIRST(&station->searches); each; each = LIST_NEXT(each, entry))
			if (each->anchor.peer_port == from.peer_port)
				search_note_hint(each, handshake_read_refusal(&each->handshake, &head, length));
	}
}

/* Takes turns through FABSOCK_SIDE_PORTS, so that a long range which is nearly full is searched a piece at a time. */
static int open_on_side_port(int (*open_port)(const struct tuple *, uint16_t), const struct tuple *anchor)
{
	static unsigned turn;
	unsigned count = settings.side_port_last - settings.side_port_first + 1;
	int fd = -EADDRINUSE;

	for (unsigned i = 0; i < least(count, PORTS_AT_ONCE) && fd == -EADDRINUSE; i++)
		fd = open_port(anchor, settings.side_port_first + turn++ % count);
	return fd;
}

static int open_sockets(struct station *station)
{
	station->listener = open_on_side_port(side_listen, &station->name);
	if (station->listener < 0)
		return station->listener;
	station->udp = open_on_side_port(side_open_udp, &station->name);
	if (station->udp < 0)
		return station->udp;

	int error = side_local_name(station->listener, &station->name);

	if (!error)
		error = loop_watch(station->listener, EPOLLIN | EPOLLET, &station->callers);
	return error ? error : loop_watch(station->udp, EPOLLIN, &station->refusals);
}

static void close_station(struct station *station)
{
	calls_end(&station->calls);
	if (station->listener >= 0)
		loop_drop(&station->listener, &station->callers);
	if (station->udp >= 0)
		loop_drop(&station->udp, &station->refusals);
	LIST_REMOVE(station, entry);
	pool_put(&pool, station);
}

static int open_station(const struct tuple *anchor, struct station **opened)
{
	struct station *station = pool_get(&pool);

	if (!station)
		return -ENOMEM;
	*station = (struct station){
		.name = *anchor, .udp = -1, .callers.ready = take_caller, .refusals.ready = receive_refusals
	};
	calls_init(&station->calls, WAITING_CALLS);
	LIST_INSERT_HEAD(&stations, station, entry);

	int error = open_sockets(station);

	if (error)
		close_station(station);
	else
		*opened = station;
	return error;
}

static int join_station(struct remote_search *search)
{
	const struct tuple *anchor = &search->anchor;
	struct station *station = LIST_FIRST(&stations);

	if (!renew_nonce(search))
		return -EAGAIN;
	while (station &&
	       !(IN6_ARE_ADDR_EQUAL(&station->name.local, &anchor->local) && station->name.scope == anchor->scope))
		station = LIST_NEXT(station, entry);

	int error = station ? 0 : open_station(anchor, &station);

	if (!error) {
		search->station = station;
		LIST_INSERT_HEAD(&station->searches, search, entry);
	}
	return error;
}

static void send_hello(struct timer *timer)
{
	struct remote_search *search = container_of(timer, struct remote_search, retry);
	struct rendezvous_greeting hello;

	search_retry_later(search);
	if (!search->station)
		search_note_error(search, join_station(search));
	if (!search->station)
		return;

	const struct keyring *keys = keyring_current();

	for (const struct key *key = keys->keys; key < keys->keys + keys->count; key++) {
		handshake_write(&search->handshake, key, GREETING_HELLO, search->station->name.local_port, &hello);
		side_send_to(search->station->udp, &search->anchor, search->anchor.peer_port, &hello, sizeof hello);
	}
}

void acceptor_start(struct remote_search *search)
{
	search->retry.fire = send_hello;
	send_hello(&search->retry);
}

void acceptor_stop(struct remote_search *search)
{
	if (!search->station)
		return;
	LIST_REMOVE(search, entry);
	if (LIST_EMPTY(&search->station->searches))
		close_station(search->station);
}

void acceptor_forget(void)
{
	LIST_INIT(&stations);
	marked = false;
}
