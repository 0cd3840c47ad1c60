/*
 * An input is a kind and a mask that is laid over the true greeting of that kind, so that it gets past the first
 * checks; its length is the greeting's. Only the true greeting may pass, and no other may teach the reader anything.
 */
#include "rstream/peer/remote/handshake.h"
#include "tests/fuzz/fuzz.h"

static const struct key key = { "a key for fuzzing" };
static const struct handshake agreed = {
	.anchor = { .connector_port = 1, .acceptor_port = 2 },
	.channel = { .connector_port = 3, .acceptor_port = 4 },
	.connector_nonce = "connector",
	.acceptor_nonce = "acceptor",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	static const enum greeting_kind kinds[] = { GREETING_HELLO, GREETING_ANSWER, GREETING_OPEN };
	enum greeting_kind kind = kinds[fuzz_byte(&input) % ARRAY_LENGTH(kinds)];
	struct handshake reader = agreed;
	struct rendezvous_greeting genuine, heard;
	size_t length = least(input.size, sizeof heard);

	fuzz_check(crypto_load());
	handshake_write(&agreed, &key, 1, kind, &genuine);
	heard = genuine;
	for (size_t i = 0; i < sizeof heard; i++)
		((uint8_t *)&heard)[i] ^= fuzz_byte(&input);

	bool has_mac = false, passed = handshake_read(&reader, &key, kind, &heard, length) == REASON_NONE;

	for (unsigned i = 0; i < (kind == GREETING_HELLO ? MOST_KEYS : 1); i++)
		has_mac |= memcmp(heard.macs[i], genuine.macs[0], MAC_SIZE) == 0;
	fuzz_check(passed ==
		   (length == sizeof heard && has_mac && memcmp(&heard.head, &genuine.head, sizeof heard.head) == 0));
	fuzz_check(!passed || handshake_is_complete(&heard, length));
	fuzz_check(memcmp(&reader, &agreed, sizeof reader) == 0);
	return 0;
}
