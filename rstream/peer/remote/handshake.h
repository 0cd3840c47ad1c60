/*
 * The handshake between hosts, and the keys of the control channel that it opens (docs/formats/rendezvous.md). No I/O:
 * the caller brings the bytes and the nonces, and has called crypto_load.
 */
#pragma once

#include "rstream/base/tuple.h"
#include "rstream/peer/remote/key.h"

/* All nonces that a process uses as the acceptor begin with the same mark. */
enum { HANDSHAKE_VERSION = 2, NONCE_SIZE = 16, MARK_SIZE = 8 };

enum greeting_kind { GREETING_HELLO = 1, GREETING_REFUSAL, GREETING_OPEN, GREETING_ANSWER, GREETING_TRANSLATED };

/* A TCP connection's name, the same at both of its ends. All ports here are in network order. */
struct connection_name {
	struct in6_addr connector, acceptor;
	uint16_t connector_port, acceptor_port;
};

struct greeting_head {
	uint8_t magic[4];
	uint8_t version; /* every version's messages start with these two */
	uint8_t kind;
	uint8_t unused[2];
	uint8_t nonce[NONCE_SIZE];
	struct connection_name anchor;
};

struct rendezvous_greeting {
	struct greeting_head head;
	uint8_t macs[MOST_KEYS][MAC_SIZE]; /* a hello has one for each of the sender's keys */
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
	bool connector;
	uint8_t acceptor_mark[MARK_SIZE];
};

struct connection_name connection_name_of(const struct tuple *tuple, bool connector);

/*
 * A hello needs the anchor and the connector's nonce; an answer and an open need everything. A refusal and a translated
 * take no key: they prove nothing, and only name a reason.
 */
void handshake_write(const struct handshake *handshake, const struct key *keys, unsigned key_count,
		     enum greeting_kind kind, struct rendezvous_greeting *greeting);
/* Whether so many bytes are all that is worth reading: a whole greeting, or the start of something else. */
bool handshake_is_complete(const struct rendezvous_greeting *greeting, size_t length);
/*
 * Checks `length` received bytes as a greeting of that kind, and learns the nonce of a hello or an answer. Returns
 * REASON_NONE, or with nothing learnt REASON_VERSION, _WRONG_KEY, _NAT, or _NO_PEER for what is not meant for us.
 */
enum reason handshake_read(struct handshake *handshake, const struct key *key, enum greeting_kind kind,
			   const struct rendezvous_greeting *greeting, size_t length);

void session_start(struct remote_session *session, const struct handshake *handshake, const struct key *key,
		   bool connector);
bool session_is_from(const struct remote_session *session, const struct key *key);
