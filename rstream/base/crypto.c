#include "rstream/base/crypto.h"

#include <dlfcn.h>
#include <endian.h>
#include <sodium/crypto_generichash_blake2b.h>
#include <sodium/crypto_verify_16.h>
#include <sys/random.h>

#include "rstream/base/linker.h"
#include "rstream/base/secret.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"

static _Atomic bool is_loaded;
static void *library;
static typeof(crypto_generichash_blake2b_salt_personal) *blake2b;
static typeof(crypto_verify_16) *verify;

/*
 * sodium_init stays the program's to call: it may abort, and its result tells the program whether it came first. These
 * two functions need nothing from it but the choice of a vector implementation, which short messages do not miss.
 */
bool crypto_load(void)
{
	static const char *const names[] = {
#ifdef __GLIBC__
		"$ORIGIN/libfabsock_sodium.so", /* from make bundle; musl would take the name literally */
#endif
		"libsodium.so.26", "libsodium.so.23", "libsodium.so"
	};

	if (is_loaded)
		return true;
	if (!space_allow(SPACE_HEAP) || !linker_enter())
		return false;
	for (size_t i = 0; i < ARRAY_LENGTH(names) && !(blake2b && verify); i++) {
		library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
		if (library) {
			blake2b = linker_find(library, "crypto_generichash_blake2b_salt_personal");
			verify = linker_find(library, "crypto_verify_16");
		}
	}
	if (blake2b && verify)
		is_loaded = true;
	linker_leave();
	return is_loaded;
}

void *crypto_function(const char *name)
{
	return linker_find(library, name);
}

void crypto_hash(void *hash, size_t hash_size, const struct key *key, uint64_t salt, const void *data, size_t size)
{
	static const uint8_t personal[crypto_generichash_blake2b_PERSONALBYTES] = "fabsock";
	const uint64_t padded[2] = { htole64(salt) };

	secret_begin();
	blake2b(hash, hash_size, data, size, key->bytes, sizeof key->bytes, (const uint8_t *)padded, personal);
	secret_end();
}

bool crypto_same_mac(const uint8_t one[MAC_SIZE], const uint8_t other[MAC_SIZE])
{
	return verify(one, other) == 0;
}

bool crypto_random(void *bytes, size_t size)
{
	return sys(getrandom, bytes, size, GRND_NONBLOCK) == (long)size;
}
