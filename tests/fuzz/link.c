/* A fabric link's peer: its connection data, and then its words, between our own writes and reads. */
#include "rstream/protocol/greeting.h"
#include "rstream/protocol/window.h"
#include "tests/fuzz/fuzz.h"

static void check_bounds(const struct window *window)
{
	fuzz_check(window->acked <= window->sent && window->sent <= window->written);
	fuzz_check(window->credited <= window->consumed && window->consumed <= window->received);
	fuzz_check(window->received <= window->consumed + window->size);
	fuzz_check(window->credits <= window->peer_receives && window->owed <= window->receives);
}

static void take_step(struct window *window, struct fuzz_input *input)
{
	uint8_t kind = fuzz_byte(input);
	struct window_message message;
	uint32_t value;

	fuzz_take(input, &value, sizeof value);
	if (kind % 3 == 0)
		window_accept(window, value);
	else if (kind % 3 == 1)
		window->written = least(window->written + value, window->acked + window->size);
	else
		window->consumed = least(window->consumed + value, window->received);
	while (kind < 128 && window_next(window, &message)) {
		fuzz_check((uint64_t)message.position + message.length <= window->size);
		window_commit(window, &message);
		check_bounds(window);
	}
	check_bounds(window);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint8_t encoded[GREETING_SIZE];
	struct greeting greeting;
	struct window window;

	if (greeting_decode(&greeting, data, size))
		return 0;
	greeting_encode(&greeting, encoded);
	fuzz_check(!memcmp(encoded, data, sizeof encoded));
	window_init(&window, greeting.window, WINDOW_FEWEST_RECEIVES + greeting.tag % 56);
	window_open(&window, greeting.receives);
	for (struct fuzz_input input = { data + GREETING_SIZE, size - GREETING_SIZE }; input.size;)
		take_step(&window, &input);
	return 0;
}
