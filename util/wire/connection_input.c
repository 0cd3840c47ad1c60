/* Cuts a channel's bytes into frames, and pauses the channel while a frame has nowhere to go. */
#include "util/wire/connection.h"

/* A channel counts as bulk for a few frames after a large one. */
enum { BULK_SIZE = 16384, BULK_MEMORY = 4 };

static void finish_if_whole(struct connection *connection)
{
	struct input *input = &connection->input;

	if (input->arrival.remaining)
		return;
	connection->set->callbacks->finish_frame(connection);
	connection_release_grant(connection, &input->grant);
	heap_give(&connection->set->heap, input->collected);
	input->collected = NULL;
	input->receiver = NULL;
	input->phase = INPUT_HEADER;
	connection_note_debt(connection);
}

static void begin(struct connection *connection)
{
	struct input *input = &connection->input;
	enum frame_verdict verdict;

	vector_clear(&input->arrival.sink);
	input->arrival.remaining = input->frame.length;
	verdict = connection->set->callbacks->begin_frame(connection);
	if (verdict == VERDICT_FAILED) {
		connection_fail(connection, FI_EIO);
		return;
	}
	input->phase = verdict == VERDICT_STALLED ? INPUT_STALLED : INPUT_PAYLOAD;
	connection_note_debt(connection);
	if (verdict == VERDICT_GO) {
		finish_if_whole(connection);
	} else {
		connection->channel->paused = true;
		connection->channel->ops->pause_changed(connection->channel);
	}
}

static bool decode(struct input *input)
{
	bool valid = input->header[0] == FRAME_SEQUEL ? frame_decode_sequel(&input->frame, input->header, &input->trail)
						      : frame_decode(&input->frame, input->header);

	frame_leave_trail(&input->trail, &input->frame);
	return valid;
}

/* Returns how many bytes it used. */
static size_t read_header(struct connection *connection, const uint8_t *bytes, size_t length)
{
	struct input *input = &connection->input;
	size_t size = input->header_length < FRAME_SEQUEL_SIZE ? FRAME_SEQUEL_SIZE : frame_header_size(input->header);
	size_t used = smaller(length, size - input->header_length);

	memcpy(input->header + input->header_length, bytes, used);
	input->header_length += used;
	if (input->header_length < FRAME_SEQUEL_SIZE)
		return used;
	size = frame_header_size(input->header);
	if (size && input->header_length < size)
		return used;
	input->header_length = 0;
	if (!size || !decode(input)) {
		connection_fail(connection, FI_EIO);
		return used;
	}
	input->small_run = input->frame.length >= BULK_SIZE ? 0 : smaller(input->small_run + 1, BULK_MEMORY);
	connection->channel->bulk = input->small_run < BULK_MEMORY;
	begin(connection);
	return used;
}

static void read_payload(struct connection *connection, const uint8_t *bytes, size_t length)
{
	vector_consume(&connection->input.arrival.sink, bytes, length);
	connection->input.arrival.remaining -= length;
	finish_if_whole(connection);
}

static void spill(struct connection *connection, const uint8_t *bytes, size_t length)
{
	struct input *input = &connection->input;
	uint8_t *grown = heap_take(&connection->set->heap, input->spill_length + length);

	if (!grown) {
		connection_fail(connection, FI_ENOMEM);
		return;
	}
	if (input->spill)
		payload_copy(grown, input->spill, input->spill_length);
	heap_give(&connection->set->heap, input->spill);
	payload_copy(grown + input->spill_length, bytes, length);
	input->spill = grown;
	input->spill_length += length;
}

void channel_received(struct transport_channel *channel, const uint8_t *bytes, size_t length)
{
	struct connection *connection = channel->connection;

	while (length && !connection->failure) {
		size_t used = length;

		if (channel->paused) {
			spill(connection, bytes, length);
		} else if (connection->input.phase == INPUT_HEADER) {
			used = read_header(connection, bytes, length);
		} else {
			used = smaller(length, connection->input.arrival.remaining);
			read_payload(connection, bytes, used);
		}
		bytes += used;
		length -= used;
	}
}

const struct vector *channel_destination(struct transport_channel *channel)
{
	const struct input *input = &channel->connection->input;
	bool open = input->phase == INPUT_PAYLOAD && !channel->paused && !channel->connection->failure;

	return open && input->arrival.sink.length ? &input->arrival.sink : NULL;
}

void channel_filled(struct transport_channel *channel, size_t length)
{
	read_payload(channel->connection, NULL, length);
}

static void resume(struct task *task)
{
	struct connection *connection = owner_of(task, struct connection, input.resume);
	struct input *input = &connection->input;
	struct transport_channel *channel = connection->channel;
	uint8_t *spilled = input->spill;
	size_t length = input->spill_length;

	if (connection->failure)
		return;
	input->spill = NULL;
	input->spill_length = 0;
	channel->paused = false;
	if (input->phase == INPUT_STALLED)
		begin(connection);
	else
		finish_if_whole(connection);
	if (spilled)
		channel_received(channel, spilled, length);
	heap_give(&connection->set->heap, spilled);
	if (!channel->paused)
		channel->ops->pause_changed(channel);
}

void connection_init_input(struct connection *connection)
{
	task_init(&connection->input.resume, resume);
	connection->input.arrival.resume = &connection->input.resume;
}

void connection_drop_input(struct connection *connection, int error)
{
	struct input *input = &connection->input;

	connection->set->callbacks->abandon_arrival(&input->arrival, error);
	task_cancel(&input->resume);
	connection_release_grant(connection, &input->grant);
	heap_give(&connection->set->heap, input->collected);
	heap_give(&connection->set->heap, input->spill);
	input->collected = input->spill = NULL;
	input->receiver = NULL;
}
