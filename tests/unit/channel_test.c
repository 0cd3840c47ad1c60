/* A channel between hosts delivers each message once, however the bytes are cut and bunched. */
#include <sys/socket.h>

#include "rstream/base/pool.h"
#include "rstream/peer/channel.h"
#include "rstream/peer/remote/handshake.h"
#include "tests/lib/unit.h"

enum { MOST_BYTES = 3 * CHANNEL_READ_AHEAD * sizeof(struct sealed_message) };

static struct remote_session sessions[2];
static struct channel writer, reader;
static int from_writer, to_reader;
static uint32_t sent, heard;

static int open_end(struct channel *channel, bool connector)
{
	int ends[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
	session_start(&sessions[connector], &(struct handshake){ 0 }, &(struct key){ 0 }, connector);
	channel_open(channel, ends[0], &sessions[connector], channel_keys_make(&sessions[connector]));
	return ends[1];
}

static int open_ends(void **state)
{
	(void)state;
	from_writer = open_end(&writer, true);
	to_reader = open_end(&reader, false);
	sent = heard = 0;
	return 0;
}

static int close_ends(void **state)
{
	(void)state;
	pages_put(writer.queue, writer.queue_size);
	channel_keys_free(writer.keys);
	channel_keys_free(reader.keys);
	return close(from_writer) || close(to_reader) || close(writer.fd) || close(reader.fd);
}

static void send_together(unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		assert_true(channel_queue(&writer, &(struct message){ .number = sent++, .bytes = { 0 } }));
	assert_int_equal(channel_flush(&writer), 0);
}

static void carry(size_t length)
{
	static char bytes[MOST_BYTES];
	long result;

	assert_int_equal(read(from_writer, bytes, length), length);
	assert_int_equal(write(to_reader, bytes, length), length);
	while ((result = channel_receive(&reader, &(int){ -1 })) == MESSAGE_SIZE)
		assert_int_equal(reader.inbox.message.number, heard++);
	assert_int_equal(result, -EAGAIN);
	assert_false(channel_has_read_ahead(&reader));
}

#define CHANNEL_TEST(name) TEST_WITH(name, open_ends, close_ends)

CHANNEL_TEST(bursts_of_every_size_arrive)
{
	for (unsigned count = 1; count <= 3 * CHANNEL_READ_AHEAD; count++) {
		send_together(count);
		carry(count * sizeof(struct sealed_message));
		assert_int_equal(heard, sent);
	}
}

CHANNEL_TEST(a_burst_may_be_cut_anywhere)
{
	for (size_t cut = 1; cut < MOST_BYTES; cut += 13) {
		send_together(3 * CHANNEL_READ_AHEAD);
		carry(cut);
		carry(MOST_BYTES - cut);
		assert_int_equal(heard, sent);
	}
}

static void take_two(struct sealed_message two[2])
{
	send_together(2);
	assert_int_equal(read(from_writer, two, 2 * sizeof *two), 2 * sizeof *two);
}

static long give(const struct sealed_message *sealed)
{
	assert_int_equal(write(to_reader, sealed, sizeof *sealed), sizeof *sealed);

	long result = channel_receive(&reader, &(int){ -1 });

	return result == -EAGAIN ? channel_receive(&reader, &(int){ -1 }) : result;
}

CHANNEL_TEST(a_message_does_not_show_on_the_wire)
{
	static const uint8_t zeros[8];
	struct sealed_message two[2];

	take_two(two);
	assert_null(memmem(two, sizeof two, zeros, sizeof zeros));
}

CHANNEL_TEST(a_damaged_message_ends_the_channel_for_good)
{
	struct sealed_message two[2];

	take_two(two);
	two[0].message.to ^= 1;
	assert_int_equal(give(&two[0]), -EPROTO);
	two[0].message.to ^= 1;
	assert_int_equal(give(&two[0]), -EPROTO);
}

CHANNEL_TEST(a_replayed_message_ends_the_channel)
{
	struct sealed_message two[2];

	take_two(two);
	assert_int_equal(give(&two[0]), MESSAGE_SIZE);
	assert_int_equal(give(&two[0]), -EPROTO);
}

CHANNEL_TEST(a_message_sent_back_ends_the_channel)
{
	struct sealed_message own;

	assert_true(channel_queue(&reader, &(struct message){ .bytes = { 0 } }));
	own = reader.queue[0];
	pages_put(reader.queue, reader.queue_size);
	assert_int_equal(give(&own), -EPROTO);
}

int main(void)
{
	return crypto_load() ? unit_run("channel", NULL, NULL) : 1;
}
