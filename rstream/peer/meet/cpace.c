#include "rstream/peer/meet/cpace.h"

#include <sodium/crypto_core_ristretto255.h>
#include <sodium/crypto_hash_sha512.h>
#include <sodium/crypto_scalarmult_ristretto255.h>
#include <string.h>

#include "rstream/base/check.h"
#include "rstream/base/crypto.h"

#define DOMAIN "CPaceRistretto255"

enum { HASH_BLOCK = 128, FIELDS_SIZE = 4 * HASH_BLOCK };

/* A list of fields, each after its length. All are shorter than 128 bytes, so a length takes one byte. */
struct fields {
	uint8_t bytes[FIELDS_SIZE];
	size_t length;
};

static typeof(crypto_hash_sha512) *sha512;
static typeof(crypto_core_ristretto255_from_hash) *point_from_hash;
static typeof(crypto_scalarmult_ristretto255) *multiply;
static typeof(crypto_scalarmult_ristretto255_base) *multiply_base;

static bool is_loaded(void)
{
	return sha512 && point_from_hash && multiply && multiply_base;
}

bool cpace_load(void)
{
	if (!is_loaded() && crypto_load()) {
		sha512 = crypto_function("crypto_hash_sha512");
		point_from_hash = crypto_function("crypto_core_ristretto255_from_hash");
		multiply = crypto_function("crypto_scalarmult_ristretto255");
		multiply_base = crypto_function("crypto_scalarmult_ristretto255_base");
	}
	return is_loaded();
}

static void append(struct fields *fields, const void *bytes, size_t length)
{
	check(length < HASH_BLOCK && fields->length + 1 + length <= FIELDS_SIZE);
	fields->bytes[fields->length] = length;
	memcpy(fields->bytes + fields->length + 1, bytes, length);
	fields->length += 1 + length;
}

static void digest(struct fields *fields, uint8_t hash[crypto_hash_sha512_BYTES])
{
	sha512(hash, fields->bytes, fields->length);
	explicit_bzero(fields, sizeof *fields);
}

void cpace_clamp(struct cpace_scalar *scalar)
{
	scalar->bytes[CPACE_ELEMENT_SIZE - 1] &= 0x0f; /* below the group's order */
}

struct cpace_point cpace_generator(struct cpace_input password, struct cpace_input channel, struct cpace_input session)
{
	static const uint8_t zeros[HASH_BLOCK];
	struct fields fields = { .length = 0 };
	uint8_t hash[crypto_hash_sha512_BYTES];
	struct cpace_point generator;

	append(&fields, DOMAIN, strlen(DOMAIN));
	append(&fields, password.bytes, password.length);
	append(&fields, zeros, HASH_BLOCK - 1 - fields.length);
	append(&fields, channel.bytes, channel.length);
	append(&fields, session.bytes, session.length);
	digest(&fields, hash);
	point_from_hash(generator.bytes, hash);
	return generator;
}

bool cpace_multiply(struct cpace_point *product, const struct cpace_scalar *scalar, const struct cpace_point *point)
{
	if (!point)
		return multiply_base(product->bytes, scalar->bytes) == 0;
	return multiply(product->bytes, scalar->bytes, point->bytes) == 0;
}

static void append_share(struct fields *fields, struct cpace_share share)
{
	append(fields, share.point, sizeof *share.point);
	append(fields, share.data.bytes, share.data.length);
}

void cpace_key(uint8_t key[CPACE_KEY_SIZE], struct cpace_input session, const struct cpace_point *product,
	       struct cpace_share initiator, struct cpace_share responder)
{
	struct fields fields = { .length = 0 };

	append(&fields, DOMAIN "_ISK", strlen(DOMAIN "_ISK"));
	append(&fields, session.bytes, session.length);
	append(&fields, product, sizeof *product);
	append_share(&fields, initiator);
	append_share(&fields, responder);
	digest(&fields, key);
}
