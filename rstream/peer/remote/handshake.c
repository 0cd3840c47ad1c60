#include "rstream/peer/remote/handshake.h"

#include <string.h>

_Static_assert(sizeof(struct rendezvous_greeting) == 76 && sizeof(struct handshake) == 104,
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

static struct greeting_head make_head(enum greeting_kind kind, uint16_t port, const uint8_t nonce[NONCE_SIZE])
{
	struct greeting_head head = { .version = HANDSHAKE_VERSION, .kind = kind, .port = htons(port) };

	memcpy(head.magic, magic, sizeof magic);
	memcpy(head.nonce, nonce, NONCE_SIZE);
	return head;
}

static bool is_kind(const struct greeting_head *head, size_t length, enum greeting_kind kind)
{
	return length >= sizeof *head && memcmp(head->magic, magic, sizeof magic) == 0 && head->kind == kind;
}

static void compute_mac(const struct handshake *handshake, const struct key *key, const struct greeting_head *head,
			uint8_t mac[MAC_SIZE])
{
	struct {
		struct greeting_head head;
		struct handshake handshake;
	} covered = { *head, *handshake };
	size_t known = head->kind == GREETING_HELLO ? sizeof handshake->anchor : sizeof *handshake;

	crypto_hash(mac, MAC_SIZE, key, SALT_GREETING, &covered, sizeof *head + known);
}

static uint8_t *senders_nonce(struct handshake *handshake, enum greeting_kind kind)
{
	return kind == GREETING_OPEN ? handshake->connector_nonce : handshake->acceptor_nonce;
}

void handshake_write(const struct handshake *handshake, const struct key *key, enum greeting_kind kind, uint16_t port,
		     struct rendezvous_greeting *greeting)
{
	struct handshake ours = *handshake;

	greeting->head = make_head(kind, port, senders_nonce(&ours, kind));
	greeting->anchor = handshake->anchor;
	compute_mac(handshake, key, &greeting->head, greeting->mac);
}

enum reason handshake_read(struct handshake *handshake, const struct key *key, enum greeting_kind kind,
			   const struct rendezvous_greeting *greeting, size_t length)
{
	struct handshake learnt = *handshake;
	uint8_t mac[MAC_SIZE];

	if (!is_kind(&greeting->head, length, kind))
		return REASON_NO_PEER;
	if (greeting->head.version != HANDSHAKE_VERSION)
		return REASON_VERSION;
	if (length != sizeof *greeting || memcmp(&greeting->anchor, &handshake->anchor, sizeof handshake->anchor) != 0)
		return REASON_NO_PEER;
	if (kind != GREETING_ACCEPT)
		memcpy(senders_nonce(&learnt, kind), greeting->head.nonce, NONCE_SIZE);
	compute_mac(&learnt, key, &greeting->head, mac);
	if (!crypto_same_mac(mac, greeting->mac))
		return REASON_WRONG_KEY;
	*handshake = learnt;
	return REASON_NONE;
}

struct greeting_head handshake_refusal(const struct greeting_head *hello)
{
	return make_head(GREETING_REFUSAL, 0, hello->nonce);
}

struct greeting_head handshake_translated(const struct greeting_head *hello)
{
	return make_head(GREETING_TRANSLATED, 0, hello->nonce);
}

enum reason handshake_read_refusal(const struct handshake *handshake, const struct greeting_head *head, size_t length)
{
	bool translated = is_kind(head, length, GREETING_TRANSLATED);

	if (!(translated || is_kind(head, length, GREETING_REFUSAL)) ||
	    memcmp(head->nonce, handshake->acceptor_nonce, NONCE_SIZE) != 0)
		return REASON_NO_PEER;
	if (translated)
		return REASON_NAT;
	return head->version == HANDSHAKE_VERSION ? REASON_WRONG_KEY : REASON_VERSION;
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
	session->sent = session->received = 0;
	session->connector = connector;
	memcpy(session->acceptor_mark, handshake->acceptor_nonce, MARK_SIZE);
}

bool session_is_from(const struct remote_session *session, const struct key *key)
{
	return crypto_same_mac(session->shared_key.bytes, fingerprint_of(key).bytes);
}

void session_seal(struct remote_session *session, const void *message, size_t size, uint8_t mac[MAC_SIZE])
{
	crypto_hash(mac, MAC_SIZE, &session->send_key, session->sent++, message, size);
}

bool session_verify(struct remote_session *session, const void *message, size_t size, const uint8_t mac[MAC_SIZE])
{
	uint8_t expected[MAC_SIZE];

	crypto_hash(expected, MAC_SIZE, &session->receive_key, session->received, message, size);
	if (!crypto_same_mac(expected, mac))
		return false;
	session->received++;
	return true;
}
