#include "rstream/protocol/seal.h"

/* Each record also uses the key for its tag, and for a last partial block. */
enum { RECORD_COST = 32 };

enum nonce_use { NONCE_RECORD, NONCE_NEXT_KEY };

struct __attribute__((packed)) seal_nonce {
	uint32_t use;
	uint64_t count;
};

/* The second field shows most damage at once, before the bytes that a wrong length would wait for. */
struct record_head {
	uint16_t length, inverse;
};

_Static_assert(sizeof(struct seal_nonce) == SEAL_NONCE_SIZE && sizeof(struct record_head) == RECORD_HEAD, "wire sizes");
_Static_assert(RECORD_LONGEST + SEAL_TAG_SIZE <= RECORD_TEXT_SIZE, "a record is opened in place");

unsigned seal_choose(unsigned ours, unsigned theirs)
{
	unsigned common = ours & theirs;

	return common & SEAL_PLAIN ?: common & SEAL_AES_GCM ?: common & SEAL_CHACHA20_POLY1305;
}

static void take_next_key(struct seal *seal)
{
	seal->cipher->set_key(seal->state, seal->next_key);
	explicit_bzero(seal->next_key, sizeof seal->next_key);
	seal->used = 0;
}

void seal_start(struct seal *seal, const struct seal_cipher *cipher)
{
	seal->cipher = cipher;
	seal->count = 0;
	seal->failed = false;
	take_next_key(seal);
}

/* Both ends count the same bytes, so they change keys at the same record. The new key is the old one's key stream. */
static void count_record(struct seal *seal, size_t length)
{
	seal->count++;
	seal->used += length + RECORD_COST;
	if (likely(seal->used < seal->cipher->bytes_per_key))
		return;

	struct seal_nonce nonce = { NONCE_NEXT_KEY, seal->count };

	seal->cipher->encrypt(seal->state, (uint8_t *)&nonce, seal->next_key, seal->next_key, SEAL_KEY_SIZE);
	take_next_key(seal);
}

void seal_encrypt(struct seal *seal, void *to, const void *from, size_t length)
{
	struct seal_nonce nonce = { NONCE_RECORD, seal->count };

	seal->cipher->encrypt(seal->state, (uint8_t *)&nonce, to, from, length);
	count_record(seal, length);
}

bool seal_decrypt(struct seal *seal, void *bytes, size_t length)
{
	struct seal_nonce nonce = { NONCE_RECORD, seal->count };

	if (unlikely(seal->failed || !seal->cipher->decrypt(seal->state, (uint8_t *)&nonce, bytes, length))) {
		seal->failed = true;
		return false;
	}
	count_record(seal, length);
	return true;
}

void record_put(struct records *records, struct byte_ring ring, uint64_t offset, size_t length)
{
	struct record_head head = { length, ~length };
	size_t at = offset & (ring.size - 1);

	if (likely(at + length + RECORD_OVERHEAD <= ring.size)) {
		memcpy(ring.bytes + at, &head, sizeof head);
		seal_encrypt(&records->seal, ring.bytes + at + sizeof head, records->text, length);
		return;
	}
	seal_encrypt(&records->seal, records->text, records->text, length);
	ring_copy(ring, offset, (struct byte_ring){ (uint8_t *)&head, sizeof head }, 0, sizeof head);
	ring_copy(ring, offset + sizeof head, record_text(records), 0, length + SEAL_TAG_SIZE);
}

enum trunk_frame_status record_take(struct records *records, struct byte_ring ring, uint64_t offset, uint64_t available,
				    size_t *length)
{
	struct record_head head;

	if (available < sizeof head)
		return FRAME_PARTIAL;
	ring_copy((struct byte_ring){ (uint8_t *)&head, sizeof head }, 0, ring, offset, sizeof head);
	if (unlikely((head.length ^ head.inverse) != UINT16_MAX || head.length > RECORD_LONGEST)) {
		records->seal.failed = true;
		return FRAME_BAD;
	}
	*length = head.length;
	if (available < *length + RECORD_OVERHEAD)
		return FRAME_PARTIAL;
	/* A cipher reads its input twice, to check it and to decrypt it, so it gets a copy that nobody can change. */
	ring_copy(record_text(records), 0, ring, offset + sizeof head, *length + SEAL_TAG_SIZE);
	return seal_decrypt(&records->seal, records->text, *length) ? FRAME_WHOLE : FRAME_BAD;
}
