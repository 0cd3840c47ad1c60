/* The end that called connect: it waits for a hello on UDP at its anchor's port, and calls the port that this names. */
#include <string.h>
#include <sys/epoll.h>

#include "rstream/base/hidden.h"
#include "rstream/base/secret.h"
#include "rstream/peer/remote/search.h"
#include "rstream/peer/remote/socket.h"

/* A replayed hello makes a call that leads nowhere, and the real one must not wait for it. */
enum { CALLS_AT_ONCE = 4 };

static void hear_accept(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);
	struct remote_search *search = container_of(call->list, struct remote_search, calls);

	(void)events;
	if (!call_receive(call))
		return;
	if (handshake_read(&call->handshake, &call->key, GREETING_ACCEPT, &call->heard, sizeof call->heard)) {
		call_end(call);
		return;
	}
	search->handshake = call->handshake;
	search_succeed(search, call, &search->handshake);
}

static void send_open(struct source *source, uint32_t events)
{
	struct call *call = container_of(source, struct call, source);

	(void)events;
	source->ready = hear_accept;
	if (side_local_name(call->fd, &call->channel) || !crypto_random(call->handshake.connector_nonce, NONCE_SIZE) ||
	    loop_rewatch(call->fd, EPOLLIN, source)) {
		call_end(call);
		return;
	}
	call->handshake.channel = connection_name_of(&call->channel, true);
	call_send(call, &call->handshake, GREETING_OPEN);
}

static bool is_answered(const struct remote_search *search, const uint8_t nonce[NONCE_SIZE])
{
	for (struct call *call = TAILQ_FIRST(&search->calls.oldest_first); call; call = TAILQ_NEXT(call, entry))
		if (memcmp(call->handshake.acceptor_nonce, nonce, NONCE_SIZE) == 0)
			return true;
	return memcmp(search->handshake.acceptor_nonce, nonce, NONCE_SIZE) == 0;
}

static void call_acceptor(struct remote_search *search, const struct handshake *handshake, const struct key *key,
			  uint16_t port)
{
	int fd = side_connect(&search->anchor, port);

	if (fd < 0) {
		search_note_error(search, fd);
		return;
	}

	struct call *call = call_start(&search->calls, fd, EPOLLOUT, send_open);

	if (call) {
		call->handshake = *handshake;
		secret_copy(&call->key, key, sizeof *key);
		call->channel = (struct tuple){ .peer = search->anchor.peer, .peer_port = port };
	}
}

static void hear_hello(struct remote_search *search, const struct rendezvous_greeting *hello, size_t length,
		       uint16_t from_port)
{
	struct handshake handshake = { .anchor = search->handshake.anchor };
	const struct key *key;
	enum reason verdict = search_read_greeting(&handshake, GREETING_HELLO, hello, length, &key);

	if (verdict == REASON_NONE) {
		if (!is_answered(search, handshake.acceptor_nonce))
			call_acceptor(search, &handshake, key, ntohs(hello->head.port));
	} else if (verdict != REASON_NO_PEER) {
		struct greeting_head refusal = handshake_refusal(&hello->head);

		search_note_hint(search, verdict);
		side_send_to(search->udp, &search->anchor, from_port, &refusal, sizeof refusal);
	}
}

/* A holder of the key has a connection from our port, which it knows by another name. */
static void hear_other_name(struct remote_search *search, const struct rendezvous_greeting *hello, size_t length,
			    const struct tuple *from)
{
	struct handshake handshake = { .anchor = hello->anchor };
	struct greeting_head answer = handshake_translated(&hello->head);
	struct tuple back = { .peer = from->peer, .scope = search->anchor.scope };
	const struct key *key;

	if (!search_read_greeting(&handshake, GREETING_HELLO, hello, length, &key)) {
		search_note_hint(search, REASON_NAT);
		side_send_to(search->udp, &back, from->peer_port, &answer, sizeof answer);
	}
}

static void receive_hellos(struct source *source, uint32_t events)
{
	struct remote_search *search = container_of(source, struct remote_search, hellos);

	(void)events;
	for (int i = 0; i < SEARCH_BATCH; i++) {
		struct rendezvous_greeting hello = { 0 };
		struct tuple from;
		long length = side_receive_from(search->udp, &hello, sizeof hello, &from);

		if (length < 0)
			return;
		if (IN6_ARE_ADDR_EQUAL(&from.peer, &search->anchor.peer))
			hear_hello(search, &hello, length, from.peer_port);
		if (memcmp(&hello.anchor, &search->handshake.anchor, sizeof hello.anchor) != 0)
			hear_other_name(search, &hello, length, &from);
	}
}

/* Another stream with the same port number may have it for now. */
static void take_port(struct timer *timer)
{
	struct remote_search *search = container_of(timer, struct remote_search, retry);
	int fd = side_open_udp(&search->anchor, search->anchor.local_port);
	int error = fd < 0 ? fd : loop_watch(fd, EPOLLIN, &search->hellos);

	search_note_error(search, error);
	if (error) {
		hidden_close(&fd);
		search_retry_later(search);
	}
	search->udp = fd;
}

void connector_start(struct remote_search *search)
{
	calls_init(&search->calls, CALLS_AT_ONCE);
	search->hellos.ready = receive_hellos;
	search->retry.fire = take_port;
	take_port(&search->retry);
}

void connector_stop(struct remote_search *search)
{
	calls_end(&search->calls);
	loop_drop(&search->udp, &search->hellos);
}
