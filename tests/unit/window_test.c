/* The credit window and the connection data, without a network. */
#include "rstream/protocol/greeting.h"
#include "rstream/protocol/window.h"
#include "tests/lib/unit.h"

enum { SIZE = 1 << 16, UNIT = SIZE / WINDOW_UNITS, RECEIVES = 32 };

#define WORD(length, units, receives) ((length) | (units) << 19 | (uint32_t)(receives) << 26)

/* An end, with the words that it has sent and the peer has not yet seen. */
struct end {
	struct window window;
	uint32_t wire[WINDOW_MOST_RECEIVES];
	unsigned sent, delivered;
};

static void open_ends(struct end ends[2], uint32_t size, uint32_t first_receives, uint32_t second_receives)
{
	memset(ends, 0, 2 * sizeof *ends);
	window_init(&ends[0].window, size, first_receives);
	window_init(&ends[1].window, size, second_receives);
	window_open(&ends[0].window, second_receives);
	window_open(&ends[1].window, first_receives);
}

static bool send_one(struct end *end)
{
	struct window_message message;

	if (!window_next(&end->window, &message))
		return false;
	assert_true(end->sent - end->delivered < end->window.peer_receives);
	assert_true(message.position + message.length <= end->window.size);
	window_commit(&end->window, &message);
	end->wire[end->sent++ % WINDOW_MOST_RECEIVES] = message.word;
	return true;
}

static bool deliver_one(struct end *from, struct end *to)
{
	if (from->delivered == from->sent)
		return false;
	assert_true(window_accept(&to->window, from->wire[from->delivered++ % WINDOW_MOST_RECEIVES]));
	assert_true(to->window.acked <= from->window.consumed);
	return true;
}

static void settle(struct end ends[2])
{
	for (int steps = 0; send_one(&ends[0]) || send_one(&ends[1]) || deliver_one(&ends[0], &ends[1]) ||
			    deliver_one(&ends[1], &ends[0]);
	     steps++)
		assert_true(steps < 1000);
}

static void take_random_step(struct end ends[2], unsigned *seed)
{
	int side = rand_r(seed) % 2;
	struct window *window = &ends[side].window;
	uint64_t amount = 1 + rand_r(seed) % (1 << rand_r(seed) % 21);

	switch (rand_r(seed) % 4) {
	case 0:
		window->written = least(window->written + amount, window->acked + window->size);
		break;
	case 1:
		window->consumed = least(window->consumed + amount, window->received);
		break;
	case 2:
		send_one(&ends[side]);
		break;
	default:
		if (rand_r(seed) % 64 == 0)
			while (deliver_one(&ends[side], &ends[!side]))
				;
	}
}

TEST(any_schedule_delivers_everything_and_falls_silent)
{
	for (unsigned run = 0, seed = 1; run < 2000; run++) {
		struct end ends[2];

		open_ends(ends, WINDOW_SMALLEST << run % 10, 8 + run % 56, 8 + run / 7 % 56);
		for (int step = rand_r(&seed) % 5000; step; step--)
			take_random_step(ends, &seed);
		settle(ends);
		for (int side = 0; side < 2; side++)
			ends[side].window.consumed = ends[side].window.received;
		settle(ends);
		for (int side = 0; side < 2; side++) {
			const struct window *window = &ends[side].window;

			assert_int_equal(ends[!side].window.received, window->written);
			assert_true(window->written - window->acked < window->size / 4);
			assert_true(window->credits > WINDOW_RESERVED);
		}
	}
}

TEST(an_exchange_costs_one_message_each_way)
{
	struct end ends[2];

	open_ends(ends, SIZE, RECEIVES, RECEIVES);
	for (int turn = 0; turn < 10000; turn++) {
		ends[turn % 2].window.written += 64;
		settle(ends);
		ends[!(turn % 2)].window.consumed += 64;
		settle(ends);
	}
	assert_int_equal(ends[0].sent, 5000);
	assert_int_equal(ends[1].sent, 5000);
}

TEST(writes_that_wait_for_credits_leave_together)
{
	struct end ends[2];

	open_ends(ends, SIZE, RECEIVES, RECEIVES);
	for (int i = 0; i < 1000; i++) {
		ends[0].window.written++;
		send_one(&ends[0]);
	}
	assert_int_equal(ends[0].sent, RECEIVES - WINDOW_RESERVED);
	settle(ends);
	assert_int_equal(ends[0].sent, RECEIVES - WINDOW_RESERVED + 1);
	assert_int_equal(ends[1].window.received, 1000);
}

TEST(the_accepting_end_waits_to_be_spoken_to)
{
	struct end ends[2];

	open_ends(ends, SIZE, RECEIVES, RECEIVES);
	ends[0].window.must_speak = ends[1].window.must_listen = true;
	ends[1].window.written = 5;
	assert_false(send_one(&ends[1]));
	settle(ends);
	assert_int_equal(ends[0].window.received, 5);
}

TEST(the_farewell_follows_the_last_byte)
{
	struct end ends[2];

	open_ends(ends, SIZE, RECEIVES, RECEIVES);
	for (int i = 0; i < 100; i++) {
		ends[0].window.written++;
		send_one(&ends[0]);
	}
	ends[0].window.leaving = true;
	assert_false(send_one(&ends[0]));
	settle(ends);
	assert_true(ends[1].window.peer_has_left);
	assert_int_equal(ends[1].window.received, 100);
	assert_int_equal(ends[0].wire[(ends[0].sent - 1) % WINDOW_MOST_RECEIVES], WINDOW_FAREWELL);
}

static void assert_refused(struct window *window, uint32_t word)
{
	struct window before;

	memcpy(&before, window, sizeof before);
	assert_false(window_accept(window, word));
	assert_memory_equal(&before, window, sizeof before);
}

TEST(words_that_break_a_rule_change_nothing)
{
	struct end ends[2];
	struct window *window = &ends[0].window;

	open_ends(ends, SIZE, RECEIVES, RECEIVES);
	window->written = UNIT;
	send_one(&ends[0]);
	assert_refused(window, WORD(0, 2, 0)); /* more bytes than were sent */
	assert_refused(window, WORD(0, 0, 2)); /* more receives than were used */
	assert_true(window_accept(window, WORD(SIZE - 1, 1, 1)));
	assert_refused(window, WORD(2, 0, 0)); /* across the ring's end */
	assert_true(window_accept(window, WORD(1, 0, 0)));
	assert_refused(window, WORD(1, 0, 0)); /* over unread bytes */
	for (int i = 2; i < RECEIVES; i++)
		assert_true(window_accept(window, 0));
	assert_refused(window, 0); /* without a credit */

	open_ends(ends, 1 << 20, RECEIVES, RECEIVES);
	assert_refused(window, WORD(WINDOW_LONGEST_WRITE + 1, 0, 0));
}

TEST(free_writes_are_limited_by_the_ring_alone)
{
	struct end ends[2];
	struct window *writer = &ends[0].window, *reader = &ends[1].window;
	struct window_message message;

	open_ends(ends, SIZE, RECEIVES, RECEIVES);
	writer->free_writes = reader->free_writes = true;
	while (writer->written < SIZE) {
		assert_true(window_is_clear(writer));
		writer->written++;
		assert_true(window_next(writer, &message));
		window_commit(writer, &message);
		assert_true(window_accept(reader, message.word));
	}
	assert_false(window_next(reader, &message));
	assert_refused(reader, WORD(1, 0, 0));
	for (int i = 0; i < RECEIVES; i++)
		assert_true(window_accept(reader, 0));
	assert_refused(reader, 0);
}

static const struct greeting sample = {
	true, false, true, false, RECEIVES, SIZE, 0x01020304, 0x1112131415161718, 0x21, "0123456789abcdef"
};

TEST(a_greeting_has_the_documented_bytes)
{
	uint8_t bytes[196] = { 0 };
	struct greeting read;

	greeting_encode(&sample, bytes);
	assert_memory_equal(bytes,
			    "rstm\1\5\x10\x20\1\2\3\4\x11\x12\x13\x14\x15\x16\x17\x18\0\0\0\0\0\0\0!0123456789abcdef",
			    GREETING_SIZE);
	assert_int_equal(greeting_decode(&read, bytes, sizeof bytes), 0);
	greeting_encode(&read, bytes + GREETING_SIZE);
	assert_memory_equal(bytes, bytes + GREETING_SIZE, GREETING_SIZE);
	assert_true(greeting_has_token(&read, sample.token));
	read.token[GREETING_TOKEN_SIZE - 1] ^= 1;
	assert_false(greeting_has_token(&read, sample.token));
}

TEST(bad_greetings_are_refused)
{
	static const struct {
		int at, value, error;
	} faults[] = { { 0, 'R', -EPROTO }, { 4, 2, -EPROTONOSUPPORT }, { 5, 16, -EPROTO }, { 6, 11, -EPROTO },
		       { 6, 31, -EPROTO },  { 6, 200, -EPROTO },	{ 7, 7, -EPROTO },  { 7, 64, -EPROTO } };
	uint8_t bytes[GREETING_SIZE];
	struct greeting read;

	for (size_t i = 0; i < ARRAY_LENGTH(faults); i++) {
		greeting_encode(&sample, bytes);
		bytes[faults[i].at] = faults[i].value;
		assert_int_equal(greeting_decode(&read, bytes, sizeof bytes), faults[i].error);
	}
	greeting_encode(&sample, bytes);
	for (size_t length = 0; length < sizeof bytes; length++)
		assert_int_equal(greeting_decode(&read, bytes, length), -EPROTO);
	memset(bytes + 12, 0xff, 8);
	assert_int_equal(greeting_decode(&read, bytes, sizeof bytes), -EPROTO);
}

int main(void)
{
	return unit_run("window", NULL, NULL);
}
