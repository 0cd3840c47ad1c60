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
	enum greeting_kind kind = GREETING_HELLO + fuzz_byte(&input) % 4;
	struct handshake reader = agreed;
	struct rendezvous_greeting genuine, heard;
	size_t length = input.size;

	fuzz_check(crypto_load());
	handshake_write(&agreed, &key, kind, 0, &genuine);
	heard = genuine;
	for (size_t i = 0; i < sizeof heard; i++)
		((uint8_t *)&heard)[i] ^= fuzz_byte(&input);
	if (kind == GREETING_REFUSAL) {
		enum reason hint = handshake_read_refusal(&reader, &heard.head, length);

		fuzz_check(hint == REASON_NO_PEER || memcmp(heard.head.nonce, agreed.acceptor_nonce, NONCE_SIZE) == 0);
		return 0;
	}

	bool passed = handshake_read(&reader, &key, kind, &heard, length) == REASON_NONE;

	fuzz_check(passed == (length == sizeof heard && memcmp(&heard, &genuine, sizeof heard) == 0));
	fuzz_check(memcmp(&reader, &agreed, sizeof reader) == 0);
	return 0;
}
