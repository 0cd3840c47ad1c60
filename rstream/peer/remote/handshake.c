#include "rstream/peer/remote/handshake.h"

#include <string.h>

_Static_assert(sizeof(struct rendezvous_greeting) == 188 && sizeof(struct handshake) == 104,
	       "these are hashed and sent unpadded");

/* Each use of the shared key has a salt of its own, so that no hash can stand in for another. */
enum { SALT_GREETING, SALT_CONNECTOR_KEY, SALT_ACCEPTOR_KEY, SALT_FINGERPRINT };

static const uint8_t magic[4] = { 'F', 'S', 'R', 'V' };

struct connection_name connection_name_of(const struct tuple *tuple, bool connector)
{
	uint16_t local_port = htons(tuple->local_port), peer_port = htons(tuple->peer_port);

	if (connector)
		return (struct connection_name){ tuple->local, tuple->peer, local_port, peer_port };
	return (struct connection_name){ tuple->peer, tuple->local, peer_port, local_port };
}

static void compute_mac(const struct handshake *handshake, const struct key *key, const struct greeting_head *head,
			uint8_t mac[MAC_SIZE])
{
	struct {
		struct greeting_head head;
		struct handshake handshake;
	} covered = { *head, *handshake };

	crypto_hash(mac, MAC_SIZE, key, SALT_GREETING, &covered,
		    head->kind == GREETING_HELLO ? sizeof *head : sizeof covered);
}

static uint8_t *senders_nonce(struct handshake *handshake, enum greeting_kind kind)
{
	return kind == GREETING_ANSWER ? handshake->acceptor_nonce : handshake->connector_nonce;
}

void handshake_write(const struct handshake *handshake, const struct key *keys, unsigned key_count,
		     enum greeting_kind kind, struct rendezvous_greeting *greeting)
{
	struct handshake ours = *handshake;

	*greeting = (struct rendezvous_greeting){
		.head = { .version = HANDSHAKE_VERSION, .kind = kind, .anchor = ours.anchor }
	};
	memcpy(greeting->head.magic, magic, sizeof magic);
	memcpy(greeting->head.nonce, senders_nonce(&ours, kind), NONCE_SIZE);
	for (unsigned i = 0; i < key_count; i++)
		compute_mac(handshake, &keys[i], &greeting->head, greeting->macs[i]);
}

static bool has_magic(const struct rendezvous_greeting *greeting, size_t length)
{
	return length > sizeof magic && memcmp(greeting->head.magic, magic, sizeof magic) == 0;
}

bool handshake_is_complete(const struct rendezvous_greeting *greeting, size_t length)
{
	return length == sizeof *greeting ||
	       (length > sizeof magic && (!has_magic(greeting, length) || greeting->head.version != HANDSHAKE_VERSION));
}

static enum reason reason_of_other_kind(uint8_t kind)
{
	if (kind == GREETING_TRANSLATED)
		return REASON_NAT;
	return kind == GREETING_REFUSAL ? REASON_WRONG_KEY : REASON_NO_PEER;
}

enum reason handshake_read(struct handshake *handshake, const struct key *key, enum greeting_kind kind,
			   const struct rendezvous_greeting *greeting, size_t length)
{
	const struct greeting_head *head = &greeting->head;
	struct handshake learnt = *handshake;
	uint8_t mac[MAC_SIZE];

	if (!has_magic(greeting, length))
		return REASON_NO_PEER;
	if (head->version != HANDSHAKE_VERSION)
		return REASON_VERSION;
	if (length != sizeof *greeting || memcmp(&head->anchor, &handshake->anchor, sizeof head->anchor) != 0)
		return REASON_NO_PEER;
	if (head->kind != kind)
		return kind == GREETING_ANSWER ? reason_of_other_kind(head->kind) : REASON_NO_PEER;
	if (kind != GREETING_OPEN)
		memcpy(senders_nonce(&learnt, kind), head->nonce, NONCE_SIZE);
	compute_mac(&learnt, key, head, mac);
	for (unsigned i = 0; i < (kind == GREETING_HELLO ? MOST_KEYS : 1); i++) {
		if (crypto_same_mac(mac, greeting->macs[i])) {
			*handshake = learnt;
			return REASON_NONE;
		}
	}
	/* One who answers has a key that fits our hello, so it knows the channel by another name. */
	return kind == GREETING_ANSWER ? REASON_NAT : REASON_WRONG_KEY;
}

static struct key_fingerprint fingerprint_of(const struct key *key)
{
	struct key_fingerprint fingerprint;

	crypto_hash(&fingerprint, sizeof fingerprint, key, SALT_FINGERPRINT, &(struct handshake){ 0 },
		    sizeof(struct handshake));
	return fingerprint;
}

void session_start(struct remote_session *session, const struct handshake *handshake, const struct key *key,
		   bool connector)
{
	crypto_hash(connector ? &session->send_key : &session->receive_key, KEY_SIZE, key, SALT_CONNECTOR_KEY,
		    handshake, sizeof *handshake);
	crypto_hash(connector ? &session->receive_key : &session->send_key, KEY_SIZE, key, SALT_ACCEPTOR_KEY, handshake,
		    sizeof *handshake);
	session->shared_key = fingerprint_of(key);
	session->connector = connector;
	memcpy(session->acceptor_mark, handshake->acceptor_nonce, MARK_SIZE);
}

bool session_is_from(const struct remote_session *session, const struct key *key)
{
	return crypto_same_mac(session->shared_key.bytes, fingerprint_of(key).bytes);
}
