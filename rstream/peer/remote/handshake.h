/*
 * The handshake between hosts, and the MACs of the control channel that it opens (docs/formats/rendezvous.md). No I/O:
 * the caller brings the bytes and the nonces, and has called crypto_load.
 */
#pragma once

#include "rstream/base/tuple.h"
#include "rstream/peer/remote/key.h"

/* All nonces that a process uses as the acceptor begin with the same mark. */
enum { HANDSHAKE_VERSION = 1, NONCE_SIZE = 16, MARK_SIZE = 8 };

enum greeting_kind { GREETING_HELLO = 1, GREETING_REFUSAL, GREETING_OPEN, GREETING_ACCEPT, GREETING_TRANSLATED };

/* A TCP connection's name, the same at both of its ends. All ports here are in network order. */
struct connection_name {
	struct in6_addr connector, acceptor;
	uint16_t connector_port, acceptor_port;
};

/* Every version's messages start so. A refusal is only this. */
struct greeting_head {
	uint8_t magic[4];
	uint8_t version;
	uint8_t kind;
	uint16_t port; /* in a hello: where the acceptor listens */
	uint8_t nonce[NONCE_SIZE];
};

struct rendezvous_greeting {
	struct greeting_head head;
	struct connection_name anchor;
	uint8_t mac[MAC_SIZE];
};

/* What the two ends must agree on. Each knows its own nonce at the start, and learns the rest. */
struct handshake {
	struct connection_name anchor, channel;
	uint8_t connector_nonce[NONCE_SIZE], acceptor_nonce[NONCE_SIZE];
};

/* Names a key, and does not give it away. */
struct key_fingerprint {
	uint8_t bytes[MAC_SIZE];
};

struct remote_session {
	struct key send_key, receive_key;
	struct key_fingerprint shared_key;
	uint64_t sent, received;
	bool connector;
	uint8_t acceptor_mark[MARK_SIZE];
};

struct connection_name connection_name_of(const struct tuple *tuple, bool connector);

/* A hello needs the anchor and the acceptor's nonce, and names a port; an open and an accept need everything. */
void handshake_write(const struct handshake *handshake, const struct key *key, enum greeting_kind kind, uint16_t port,
		     struct rendezvous_greeting *greeting);
/*
 * Checks `length` received bytes as a greeting of that kind, and learns the nonce of a hello or an open. Returns
 * REASON_NONE, or with nothing learnt REASON_VERSION, REASON_WRONG_KEY, or REASON_NO_PEER for what is not meant for us.
 */
enum reason handshake_read(struct handshake *handshake, const struct key *key, enum greeting_kind kind,
			   const struct rendezvous_greeting *greeting, size_t length);

/* The answer to a hello that gave REASON_VERSION or REASON_WRONG_KEY. It proves nothing, and only names a reason. */
struct greeting_head handshake_refusal(const struct greeting_head *hello);
/* The answer to a sound hello that names the connection otherwise than this end does. */
struct greeting_head handshake_translated(const struct greeting_head *hello);
/* The reason that a refusal of our hello gives, or REASON_NO_PEER for anything else. */
enum reason handshake_read_refusal(const struct handshake *handshake, const struct greeting_head *head, size_t length);

void session_start(struct remote_session *session, const struct handshake *handshake, const struct key *key,
		   bool connector);
bool session_is_from(const struct remote_session *session, const struct key *key);
void session_seal(struct remote_session *session, const void *message, size_t size, uint8_t mac[MAC_SIZE]);
/* True only for the peer's next message. */
bool session_verify(struct remote_session *session, const void *message, size_t size, const uint8_t mac[MAC_SIZE]);
