#include "rstream/link/ciphers.h"

#include <sodium/crypto_aead_aes256gcm.h>
#include <sodium/crypto_aead_chacha20poly1305.h>
#include <sys/auxv.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "rstream/base/crypto.h"
#include "rstream/base/secret.h"
#include "rstream/base/settings.h"

/* A ninetieth of what TLS 1.3 allows for one AES-GCM key. */
#define BYTES_PER_KEY (UINT64_C(1) << 32)

/* libsodium 1.0.18 uses 432 and 2,152 bytes. */
enum { AES_STACK = 1024, CHACHA_STACK = 3072 };

_Static_assert(sizeof(crypto_aead_aes256gcm_state) <= SEAL_STATE_SIZE && (int)KEY_SIZE == (int)SEAL_KEY_SIZE,
	       "a seal holds either cipher's key");

static struct {
	bool loaded, has_aes;
	typeof(crypto_aead_aes256gcm_beforenm) *aes_expand;
	typeof(crypto_aead_aes256gcm_encrypt_detached_afternm) *aes_encrypt;
	typeof(crypto_aead_aes256gcm_decrypt_detached_afternm) *aes_decrypt;
	typeof(crypto_aead_chacha20poly1305_ietf_encrypt_detached) *chacha_encrypt;
	typeof(crypto_aead_chacha20poly1305_ietf_decrypt_detached) *chacha_decrypt;
} sodium;

static void aes_set_key(void *state, const uint8_t key[SEAL_KEY_SIZE])
{
	sodium.aes_expand(state, key);
	secret_wipe_traces(AES_STACK);
}

static void aes_encrypt(const void *state, const uint8_t *nonce, uint8_t *to, const uint8_t *from, size_t length)
{
	sodium.aes_encrypt(to, to + length, NULL, from, length, NULL, 0, NULL, nonce, state);
	secret_wipe_traces(AES_STACK);
}

static bool aes_decrypt(const void *state, const uint8_t *nonce, uint8_t *bytes, size_t length)
{
	int error = sodium.aes_decrypt(bytes, NULL, bytes, length, bytes + length, NULL, 0, nonce, state);

	secret_wipe_traces(AES_STACK);
	return !error;
}

static void chacha_set_key(void *state, const uint8_t key[SEAL_KEY_SIZE])
{
	secret_copy(state, key, SEAL_KEY_SIZE);
}

static void chacha_encrypt(const void *state, const uint8_t *nonce, uint8_t *to, const uint8_t *from, size_t length)
{
	sodium.chacha_encrypt(to, to + length, NULL, from, length, NULL, 0, NULL, nonce, state);
	secret_wipe_traces(CHACHA_STACK);
}

static bool chacha_decrypt(const void *state, const uint8_t *nonce, uint8_t *bytes, size_t length)
{
	int error = sodium.chacha_decrypt(bytes, NULL, bytes, length, bytes + length, NULL, 0, nonce, state);

	secret_wipe_traces(CHACHA_STACK);
	return !error;
}

static const struct seal_cipher aes = { BYTES_PER_KEY, aes_set_key, aes_encrypt, aes_decrypt };
static const struct seal_cipher chacha = { BYTES_PER_KEY, chacha_set_key, chacha_encrypt, chacha_decrypt };

/* libsodium answers this only after sodium_init, which is the program's to call. */
static bool ask_cpu_for_aes(void)
{
#if defined(__x86_64__)
	enum { NEEDED = bit_AES | bit_PCLMUL | bit_AVX | bit_OSXSAVE, SAVES_AVX = 6 };
	unsigned eax, ebx, ecx, edx;

	if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & NEEDED) != NEEDED)
		return false;
	__asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
	return (eax & SAVES_AVX) == SAVES_AVX;
#elif defined(__aarch64__)
	enum { NEEDED = HWCAP_AES | HWCAP_PMULL };

	return (getauxval(AT_HWCAP) & NEEDED) == NEEDED;
#else
	return false;
#endif
}

/* In a virtual machine the question is slow. */
static bool cpu_has_aes(void)
{
	static int answer = -1;

	if (answer < 0)
		answer = ask_cpu_for_aes();
	return answer && !(CHECKED_BUILD && settings.test_chacha);
}

/* Where libsodium was built without AES, these functions exist and fail. */
static bool load_aes(void)
{
	crypto_aead_aes256gcm_state state;

	sodium.aes_expand = crypto_function("crypto_aead_aes256gcm_beforenm");
	sodium.aes_encrypt = crypto_function("crypto_aead_aes256gcm_encrypt_detached_afternm");
	sodium.aes_decrypt = crypto_function("crypto_aead_aes256gcm_decrypt_detached_afternm");
	return sodium.aes_expand && sodium.aes_encrypt && sodium.aes_decrypt &&
	       sodium.aes_expand(&state, (struct key){ 0 }.bytes) == 0;
}

bool ciphers_load(void)
{
	if (!sodium.loaded && crypto_load()) {
		sodium.chacha_encrypt = crypto_function("crypto_aead_chacha20poly1305_ietf_encrypt_detached");
		sodium.chacha_decrypt = crypto_function("crypto_aead_chacha20poly1305_ietf_decrypt_detached");
		sodium.has_aes = cpu_has_aes() && load_aes();
		sodium.loaded = sodium.chacha_encrypt && sodium.chacha_decrypt;
	}
	return sodium.loaded;
}

const struct seal_cipher *ciphers_find(unsigned kind)
{
	if (!sodium.loaded)
		return NULL;
	return kind == SEAL_CHACHA20_POLY1305 ? &chacha : kind == SEAL_AES_GCM && sodium.has_aes ? &aes : NULL;
}

unsigned ciphers_allowed(void)
{
#ifdef __x86_64__
	bool has_aes = sodium.loaded ? sodium.has_aes : cpu_has_aes();
#else
	bool has_aes = sodium.has_aes; /* libsodium 1.0.18 has none here */
#endif

	return SEAL_CHACHA20_POLY1305 | (has_aes ? SEAL_AES_GCM : 0) | (settings.encrypt ? 0 : SEAL_PLAIN);
}
