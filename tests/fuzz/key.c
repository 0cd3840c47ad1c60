/* Whatever passes for a key file gives a key that can be written and read back; the rest changes nothing. */
#include "rstream/peer/remote/key.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct keyring keys = { 0 }, again = { 0 };
	char text[MOST_KEYS][KEY_TEXT_SIZE];
	unsigned line;

	if (key_parse(data, size, &keys, &line)) {
		fuzz_check(size >= keys.count * KEY_TEXT_SIZE - 1);
		for (unsigned i = 0; i < keys.count; i++)
			key_format(&keys.keys[i], text[i]);
		fuzz_check(key_parse(text, keys.count * KEY_TEXT_SIZE, &again, &line));
	}
	fuzz_check(memcmp(&keys, &again, sizeof keys) == 0);
	return 0;
}
