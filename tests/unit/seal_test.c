/* Records under libsodium's ciphers, and the keys that two ends derive for a trunk. */
#include "rstream/base/settings.h"
#include "rstream/link/ciphers.h"
#include "rstream/link/trunk/keys.h"
#include "tests/lib/unit.h"

enum { SMALL = 76, WIRE = SMALL + RECORD_OVERHEAD };

static uint8_t bytes[64 << 10];
static const struct byte_ring ring = { bytes, sizeof bytes };
static struct records out, in;
static struct seal_cipher cipher;

static void start(void **state, uint64_t bytes_per_key)
{
	const struct seal_cipher *found = ciphers_find((uintptr_t)*state);

	if (!found)
		skip();
	/* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): skip does not return */
	cipher = *found;
	cipher.bytes_per_key = bytes_per_key ?: cipher.bytes_per_key;
	memset(out.seal.next_key, 0, SEAL_KEY_SIZE);
	memset(in.seal.next_key, 0, SEAL_KEY_SIZE);
	seal_start(&out.seal, &cipher);
	seal_start(&in.seal, &cipher);
}

static void put(struct records *records, uint64_t offset, size_t length)
{
	for (size_t i = 0; i < length; i++)
		records->text[i] = i + length;
	record_put(records, ring, offset, length);
}

static enum trunk_frame_status take(struct records *records, uint64_t offset)
{
	return record_take(records, ring, offset, ring.size, &(size_t){ 0 });
}

static void carry(uint64_t offset, size_t length)
{
	size_t taken = 0;

	put(&out, offset, length);
	assert_int_equal(record_take(&in, ring, offset, RECORD_HEAD - 1, &taken), FRAME_PARTIAL);
	assert_int_equal(record_take(&in, ring, offset, length + RECORD_OVERHEAD - 1, &taken), FRAME_PARTIAL);
	assert_int_equal(record_take(&in, ring, offset, length + RECORD_OVERHEAD, &taken), FRAME_WHOLE);
	assert_int_equal(taken, length);
	for (size_t i = 0; i < length; i++)
		assert_int_equal(in.text[i], (uint8_t)(i + length));
}

#define WITH(name, kind) ((struct CMUnitTest){ #name " with " #kind, name, NULL, NULL, (void *)(kind) })
#define CIPHER_TEST(name) TEST_AS(name, WITH(name, SEAL_CHACHA20_POLY1305), WITH(name, SEAL_AES_GCM))

CIPHER_TEST(a_record_may_wrap_anywhere)
{
	start(state, 0);
	for (size_t before_end = 0; before_end <= WIRE; before_end++)
		carry(ring.size - before_end, SMALL);
	carry(1, 0);
	carry(ring.size - 1000, RECORD_LONGEST);
}

/* Sixteen zeros under a key and a nonce of zeros: the GCM specification's case 14, and RFC 8439's A.1 #2. */
CIPHER_TEST(the_ciphers_are_the_standard_ones)
{
	uint8_t text[16 + SEAL_TAG_SIZE] = { 0 };

	start(state, 0);
	seal_encrypt(&out.seal, text, text, 16);
	if ((uintptr_t)*state == SEAL_AES_GCM)
		assert_memory_equal(text + 12, "\xba\xf3\x9d\x18\xd0\xd1\xc8\xa7", 8);
	else
		assert_memory_equal(text, "\x9f\x07\xe7\xbe\x55\x51\x38\x7a", 8);
}

CIPHER_TEST(every_changed_bit_is_found)
{
	for (unsigned bit = 0; bit < 8 * WIRE; bit++) {
		start(state, 0);
		put(&out, 0, SMALL);
		bytes[bit / 8] ^= 1 << bit % 8;
		assert_int_equal(record_take(&in, ring, 0, WIRE, &(size_t){ 0 }), FRAME_BAD);
		bytes[bit / 8] ^= 1 << bit % 8;
		assert_int_equal(take(&in, 0), FRAME_BAD);
	}
}

CIPHER_TEST(a_forged_length_is_found)
{
	static const uint16_t lengths[] = { 0, SMALL - 1, SMALL + 1, RECORD_LONGEST + 1, UINT16_MAX };

	for (size_t i = 0; i < ARRAY_LENGTH(lengths); i++) {
		start(state, 0);
		put(&out, 0, SMALL);
		memcpy(bytes, (uint16_t[]){ lengths[i], ~lengths[i] }, RECORD_HEAD);
		assert_int_equal(take(&in, 0), FRAME_BAD);
	}
}

CIPHER_TEST(records_open_once_and_in_order)
{
	start(state, 0);
	carry(0, SMALL);
	assert_int_equal(take(&in, 0), FRAME_BAD);

	start(state, 0);
	put(&out, 0, SMALL);
	put(&out, WIRE, SMALL);
	assert_int_equal(take(&in, WIRE), FRAME_BAD);
}

CIPHER_TEST(both_ends_change_keys_together)
{
	uint8_t before[SEAL_STATE_SIZE];
	unsigned changes = 0;

	start(state, 1000);
	for (size_t length = 0; length < 200; length++) {
		memcpy(before, out.seal.state, sizeof before);
		carry(0, length);
		changes += memcmp(before, out.seal.state, sizeof before) != 0;
	}
	assert_in_range(changes, 20, 27);
}

/* Returns the kind, after checking that each end opens the other's records and not its own. */
static unsigned agree(bool proposer_encrypts, bool follower_encrypts, bool follower_has_aes)
{
	struct trunk_keying proposer = { 0 }, follower = { 0 };
	struct trunk_keys *near, *far;
	struct seal_terms terms;

	settings.encrypt = follower_encrypts;
	proposer.peer_kinds = ciphers_allowed() & ~(follower_has_aes ? 0 : SEAL_AES_GCM);
	settings.encrypt = proposer_encrypts;
	assert_int_equal(trunk_keys_propose(&proposer, &terms, &near), REASON_NONE);
	settings.encrypt = follower_encrypts;
	assert_int_equal(trunk_keys_follow(&follower, &terms, &far), REASON_NONE);
	assert_int_equal(!near, terms.kind == SEAL_PLAIN);
	assert_int_equal(!far, terms.kind == SEAL_PLAIN);
	if (near && far) {
		put(&near->out, 0, SMALL);
		put(&far->out, WIRE, SMALL);
		assert_memory_not_equal(bytes, bytes + WIRE, WIRE);
		assert_int_equal(take(&far->in, 0), FRAME_WHOLE);
		assert_int_equal(take(&near->in, WIRE), FRAME_WHOLE);
	}
	trunk_keys_free(near);
	trunk_keys_free(far);
	return terms.kind;
}

TEST(a_trunk_is_plain_only_if_both_ends_say_so)
{
	unsigned best = ciphers_find(SEAL_AES_GCM) ? SEAL_AES_GCM : SEAL_CHACHA20_POLY1305;
	struct trunk_keys *keys;

	assert_int_equal(agree(false, false, true), SEAL_PLAIN);
	assert_int_equal(agree(true, false, true), best);
	assert_int_equal(agree(false, true, true), best);
	assert_int_equal(agree(true, true, false), SEAL_CHACHA20_POLY1305);
	for (unsigned kind = SEAL_AES_GCM + 1; kind <= UINT8_MAX; kind++)
		assert_int_equal(
			trunk_keys_follow(&(struct trunk_keying){ 0 }, &(struct seal_terms){ kind, 1, { 0 } }, &keys),
			REASON_PEER_BROKEN);
}

TEST(terms_are_followed_once)
{
	struct trunk_keying follower = { 0 };
	struct seal_terms terms = { SEAL_CHACHA20_POLY1305, 2, { 0 } };
	struct trunk_keys *keys;

	assert_int_equal(trunk_keys_follow(&follower, &terms, &keys), REASON_NONE);
	trunk_keys_free(keys);
	for (; terms.serial; terms.serial--)
		assert_int_equal(trunk_keys_follow(&follower, &terms, &keys), REASON_UPGRADING);
}

TEST(keys_depend_on_the_secret_and_on_the_terms)
{
	static const struct key secret = { { 1 } };

	for (unsigned change = 0; change < 4; change++) {
		struct trunk_keying proposer = { .secret = &secret }, follower = proposer;
		struct trunk_keys *near, *far;
		struct seal_terms terms;

		assert_int_equal(trunk_keys_propose(&proposer, &terms, &near), REASON_NONE);
		follower.secret = change == 1 ? NULL : &secret;
		terms.serial += change == 2;
		terms.seed[15] ^= change == 3;
		assert_int_equal(trunk_keys_follow(&follower, &terms, &far), REASON_NONE);
		put(&near->out, 0, SMALL);
		assert_int_equal(take(&far->in, 0), change ? FRAME_BAD : FRAME_WHOLE);
		trunk_keys_free(near);
		trunk_keys_free(far);
	}
}

int main(void)
{
	return ciphers_load() ? unit_run("seal", NULL, NULL) : 1;
}
