/* Whatever passes for a key file gives a key that can be written and read back; the rest changes nothing. */
#include "rstream/peer/remote/key.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct key key = { 0 }, again = { 0 };
	char text[KEY_TEXT_SIZE];

	if (key_parse(data, size, &key)) {
		fuzz_check(size >= KEY_TEXT_SIZE - 1);
		key_format(&key, text);
		fuzz_check(key_parse(text, sizeof text, &again));
	}
	fuzz_check(memcmp(&key, &again, sizeof key) == 0);
	return 0;
}
