/* Keyed BLAKE2b from libsodium, which is loaded on first use, and random bytes from the kernel. */
#pragma once

#include "rstream/base/common.h"

enum { KEY_SIZE = 32, MAC_SIZE = 16 };

struct key {
	uint8_t bytes[KEY_SIZE];
};

/* Must have returned true before anything is hashed. */
bool crypto_load(void);
/* Another of libsodium's functions, or NULL. */
void *crypto_function(const char *name);
void crypto_hash(void *hash, size_t hash_size, const struct key *key, uint64_t salt, const void *data, size_t size);
/* Takes the same time wherever they differ. */
bool crypto_same_mac(const uint8_t one[MAC_SIZE], const uint8_t other[MAC_SIZE]);
/* At most 256 bytes. Fails rather than wait for the kernel's generator to be seeded. */
bool crypto_random(void *bytes, size_t size);
