/*
 * Authenticated encryption for one direction of an ordered stream (docs/formats/seal.md). The nonce counts the records,
 * so one that is forged, damaged, replayed, dropped or out of order does not open. The caller brings the cipher, keeps
 * these structs in secret memory, and lets one thread at a time use each.
 */
#pragma once

#include "rstream/protocol/frame.h"

enum { SEAL_KEY_SIZE = 32, SEAL_NONCE_SIZE = 12, SEAL_TAG_SIZE = 16, SEAL_STATE_SIZE = 512 };

/* Bits, as on the wire. Of those that both ends allow, the highest is used. */
enum seal_kind { SEAL_CHACHA20_POLY1305 = 1 << 0, SEAL_AES_GCM = 1 << 1, SEAL_PLAIN = 1 << 2 };

/* What a trunk's keys are made from. */
struct __attribute__((packed)) seal_terms {
	uint8_t kind; /* one of enum seal_kind */
	uint32_t serial; /* counts the trunks that the sender has proposed on this channel, from 1 */
	uint8_t seed[16];
};

struct seal_cipher {
	uint64_t bytes_per_key;
	void (*set_key)(void *state, const uint8_t key[SEAL_KEY_SIZE]);
	/* The tag follows the `length` bytes of ciphertext. `to` may be `from`. */
	void (*encrypt)(const void *state, const uint8_t *nonce, uint8_t *to, const uint8_t *from, size_t length);
	bool (*decrypt)(const void *state, const uint8_t *nonce, uint8_t *bytes, size_t length);
};

struct seal {
	_Alignas(16) uint8_t state[SEAL_STATE_SIZE];
	uint8_t next_key[SEAL_KEY_SIZE + SEAL_TAG_SIZE];
	const struct seal_cipher *cipher;
	uint64_t count, used;
	bool failed;
};

/* The kind to use, or 0. */
unsigned seal_choose(unsigned ours, unsigned theirs);

/* The key is in `next_key`, and must never have been used before. */
void seal_start(struct seal *seal, const struct seal_cipher *cipher);
/* Writes length + SEAL_TAG_SIZE bytes. `to` may be `from`. */
void seal_encrypt(struct seal *seal, void *to, const void *from, size_t length);
/* In place; the tag follows the `length` bytes. After one failure, every call fails. */
bool seal_decrypt(struct seal *seal, void *bytes, size_t length);

/* Records in a ring: a length, that many encrypted bytes, and a tag. One may hold several frames. */
enum { RECORD_HEAD = 4, RECORD_OVERHEAD = RECORD_HEAD + SEAL_TAG_SIZE };
enum { RECORD_LONGEST = sizeof(struct trunk_frame) + FRAME_LONGEST, RECORD_TEXT_SIZE = 2 * FRAME_LONGEST };

struct records {
	struct seal seal;
	_Alignas(64) uint8_t text[RECORD_TEXT_SIZE];
};

/* Where a record's plain bytes lie, from offset 0. */
static inline struct byte_ring record_text(struct records *records)
{
	return (struct byte_ring){ records->text, sizeof records->text };
}

/* Seals the first `length` bytes of the text, at most RECORD_LONGEST, into length + RECORD_OVERHEAD of the ring. */
void record_put(struct records *records, struct byte_ring ring, uint64_t offset, size_t length);
/*
 * Opens the record at `offset`, of which `available` bytes have come, into the text. The peer may write to the ring
 * meanwhile. A length is proved only by the tag, so the caller must not wait for ever on FRAME_PARTIAL.
 */
enum trunk_frame_status record_take(struct records *records, struct byte_ring ring, uint64_t offset, uint64_t available,
				    size_t *length);
