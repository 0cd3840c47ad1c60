#include "rstream/link/trunk/keys.h"

#include "rstream/base/clock.h"
#include "rstream/base/secret.h"
#include "rstream/base/settings.h"
#include "rstream/base/space.h"
#include "rstream/link/ciphers.h"

enum { SALT_FROM_PROPOSER, SALT_FROM_FOLLOWER };

enum reason trunk_keys_prepare(void)
{
	if (ciphers_load() || !settings.encrypt)
		return REASON_NONE;
	return space_allow(SPACE_HEAP) ? REASON_NO_SODIUM : REASON_MEMORY;
}

/* On this host only the seed is secret. It has come over a Unix socket. */
static void start_seal(struct seal *seal, const struct trunk_keying *keying, const struct seal_terms *terms,
		       uint64_t salt)
{
	static const struct key none;

	crypto_hash(seal->next_key, SEAL_KEY_SIZE, keying->secret ?: &none, salt, terms, sizeof *terms);
	seal_start(seal, ciphers_find(terms->kind));
}

static enum reason make_keys(const struct trunk_keying *keying, const struct seal_terms *terms, bool proposer,
			     struct trunk_keys **keys)
{
	if (terms->kind == SEAL_PLAIN && !settings.encrypt)
		return REASON_NONE;
	if (!ciphers_find(terms->kind))
		return terms->kind == SEAL_AES_GCM || terms->kind == SEAL_CHACHA20_POLY1305 ? REASON_NO_SODIUM
											    : REASON_PEER_BROKEN;
	if (!(*keys = secret_pages_get(sizeof **keys)))
		return REASON_MEMORY;
	start_seal(&(*keys)->out.seal, keying, terms, proposer ? SALT_FROM_PROPOSER : SALT_FROM_FOLLOWER);
	start_seal(&(*keys)->in.seal, keying, terms, proposer ? SALT_FROM_FOLLOWER : SALT_FROM_PROPOSER);
	return REASON_NONE;
}

static unsigned choose_kind(const struct trunk_keying *keying)
{
	return seal_choose(ciphers_allowed(), keying->peer_kinds | SEAL_CHACHA20_POLY1305);
}

/* The best of a few, since the first faults its pages in and any may be interrupted. 0 without memory. */
static uint64_t measure_rate(const struct seal_cipher *cipher)
{
	enum { TRIES = 6 };
	struct records *records = pages_get(sizeof *records);
	uint64_t shortest = NEVER;

	if (!records)
		return 0;
	seal_start(&records->seal, cipher);
	for (int i = 0; i < TRIES; i++) {
		uint64_t before = clock_now();

		seal_encrypt(&records->seal, records->text, records->text, FRAME_LONGEST);

		uint64_t time = clock_now() - before;

		shortest = least(shortest, time);
	}
	pages_put(records, sizeof *records);
	return FRAME_LONGEST * SECOND / most(shortest, 1);
}

uint64_t trunk_keys_rate(const struct trunk_keying *keying)
{
	static uint64_t rates[2];
	unsigned kind = choose_kind(keying);
	const struct seal_cipher *cipher = ciphers_find(kind);
	uint64_t *rate = &rates[kind == SEAL_AES_GCM];

	if (!cipher)
		return UINT64_MAX;
	if (!*rate)
		*rate = measure_rate(cipher);
	return *rate;
}

enum reason trunk_keys_propose(struct trunk_keying *keying, struct seal_terms *terms, struct trunk_keys **keys)
{
	*keys = NULL;
	terms->kind = choose_kind(keying);
	terms->serial = ++keying->proposed;
	if (!crypto_random(terms->seed, sizeof terms->seed))
		return REASON_LINK_FAILED;
	return make_keys(keying, terms, true, keys);
}

enum reason trunk_keys_follow(struct trunk_keying *keying, const struct seal_terms *terms, struct trunk_keys **keys)
{
	*keys = NULL;
	if (terms->serial <= keying->followed)
		return REASON_UPGRADING;
	keying->followed = terms->serial;
	return make_keys(keying, terms, false, keys);
}

void trunk_keys_free(struct trunk_keys *keys)
{
	if (!keys)
		return;
	explicit_bzero(&keys->out.seal, sizeof keys->out.seal);
	explicit_bzero(&keys->in.seal, sizeof keys->in.seal);
	pages_put(keys, sizeof *keys);
}
