/* Records in a ring that anybody may write to: whatever opens is exactly what was sealed next. */
#include "rstream/link/ciphers.h"
#include "tests/fuzz/fuzz.h"

enum { RING_SIZE = 32 << 10, MOST_RECORDS = 64 };
enum { PUT, TAKE, CHANGE, REPEAT, MOVES };

static uint8_t bytes[RING_SIZE];
static const struct byte_ring ring = { bytes, RING_SIZE };
static struct records out, in;

static struct run {
	uint64_t written, read;
	size_t lengths[MOST_RECORDS], put, taken;
	bool tampered, failed;
} run;

static uint16_t take_number(struct fuzz_input *input)
{
	uint16_t number;

	fuzz_take(input, &number, sizeof number);
	return number;
}

static void put(size_t length)
{
	if (run.put == MOST_RECORDS || run.written - run.read + length + RECORD_OVERHEAD > RING_SIZE)
		return;
	memset(out.text, (int)run.put, length);
	record_put(&out, ring, run.written, length);
	run.written += length + RECORD_OVERHEAD;
	run.lengths[run.put++] = length;
}

static void take(size_t available)
{
	size_t length;
	enum trunk_frame_status status = record_take(&in, ring, run.read, available, &length);

	run.failed |= status == FRAME_BAD;
	fuzz_check(!run.failed || run.tampered);
	if (status != FRAME_WHOLE)
		return;
	fuzz_check(!run.failed && run.taken < run.put && length == run.lengths[run.taken]);
	for (size_t i = 0; i < length; i++)
		fuzz_check(in.text[i] == run.taken);
	run.read += length + RECORD_OVERHEAD;
	run.taken++;
}

static void move(struct fuzz_input *input)
{
	unsigned kind = fuzz_byte(input) % MOVES;
	uint16_t number = take_number(input);

	run.tampered |= kind >= CHANGE;
	if (kind == PUT) {
		put(number % (RECORD_LONGEST + 1));
	} else if (kind == TAKE) {
		take(least(number, run.tampered ? RING_SIZE : run.written - run.read));
	} else if (kind == CHANGE) {
		bytes[(run.read + number) % RING_SIZE] ^= fuzz_byte(input);
	} else {
		for (unsigned left = fuzz_byte(input); left--;)
			bytes[(run.read + left) % RING_SIZE] = bytes[(run.read + left - number) % RING_SIZE];
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };

	fuzz_check(ciphers_load());

	struct seal_cipher cipher =
		*(ciphers_find(fuzz_byte(&input) & SEAL_AES_GCM) ?: ciphers_find(SEAL_CHACHA20_POLY1305));

	cipher.bytes_per_key = take_number(&input);
	run = (struct run){ .read = take_number(&input) };
	run.written = run.read;
	memset(bytes, 0, sizeof bytes);
	seal_start(&out.seal, &cipher);
	seal_start(&in.seal, &cipher);
	while (input.size)
		move(&input);
	for (size_t left = run.put - run.taken; left--;)
		take(run.written - run.read);
	fuzz_check(run.tampered || run.taken == run.put);
	return 0;
}
